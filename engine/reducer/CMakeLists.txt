shardline_layer(reducer
  SOURCES cost.cpp grad_bucket_impl.cpp gradient_averager.cpp hooks/cost.cpp hooks/factory.cpp
          hooks/layout.cpp hooks/power_sgd.cpp hooks/quantization.cpp reduce_scatter.cpp reducer.cpp
  USES comm plan)
