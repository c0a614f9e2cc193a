shardline_layer(checkpoint
  SOURCES export/export.cpp export/exporter.cpp export/file_names.cpp export/layout_format.cpp
          export/transaction.cpp format/checkpoint_index.cpp format/manifest.cpp
          format/safetensors.cpp import/builder.cpp import/detection.cpp inspect.cpp
          io/file_reader.cpp io/files.cpp io/rank_file_writer.cpp io/safetensors_writer.cpp
          io/save_transaction.cpp load.cpp parameter_checksum.cpp parameter_sources.cpp
          rank_state.cpp save.cpp save_handle.cpp shard_reader.cpp shard_writer.cpp
          weight_verifier.cpp
  USES optim reducer
  PRIVATE nlohmann_json::nlohmann_json)
