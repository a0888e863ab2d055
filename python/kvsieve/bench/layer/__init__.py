"""The part of the benchmark that runs a model's selection and then its attention, against SGLang's own on Hopper."""
