"""The places that a job's weights can come from, one `WeightSource` each."""
