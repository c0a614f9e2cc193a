shardline_layer(offload
  SOURCES cost.cpp device_cache.cpp pipeline.cpp storage.cpp tile_store.cpp
  USES plan swap)
