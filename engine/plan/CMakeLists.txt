shardline_layer(plan
  SOURCES cost.cpp device_placement.cpp layout.cpp placement.cpp plan.cpp planner.cpp
  USES comm config ops)
