#include "engine/checkpoint/export/layout_format.h"

namespace shardline::checkpoint {

Json serialize_layout(const ExportLayout& layout) {
  Json items = Json::array();
  for (const auto& [key, source, offset, shape, file, is_computed] : layout.items) {
    Json item = {{"key", key}, {"source", source}, {"offset", offset}, {"shape", shape}};
    if (!file.empty()) item["file"] = file;
    if (is_computed) item["computed"] = true;
    items.push_back(std::move(item));
  }
  Json field = {{"adapter", layout.adapter}, {"files", layout.files}, {"items", std::move(items)}};
  if (!layout.attached_files.empty()) field["attached_files"] = layout.attached_files;
  return field;
}

ExportLayout parse_layout(const Json& field) {
  ExportLayout layout = {.adapter = field.at("adapter")};
  field.at("files").get_to(layout.files);
  if (field.contains("attached_files")) field.at("attached_files").get_to(layout.attached_files);
  for (const Json& item : field.at("items").get_ref<const Json::array_t&>()) {
    layout.items.push_back({item.at("key"), item.at("source"), parse_count(item.at("offset")),
                            parse_counts(item.at("shape")), item.value("file", ""),
                            item.value("computed", false)});
  }
  return layout;
}

}  // namespace shardline::checkpoint
