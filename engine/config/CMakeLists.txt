shardline_layer(config
  SOURCES config.cpp deepspeed/accelerate.cpp deepspeed/document.cpp deepspeed/features.cpp
          deepspeed/import.cpp deepspeed/loop.cpp deepspeed/training.cpp reader.cpp schema.cpp
          writer.cpp yaml/json.cpp yaml/scalars.cpp yaml/value.cpp
  USES base
  PRIVATE yaml::yaml)
