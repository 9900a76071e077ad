"""The GRPO trainer, as a library that knows neither Prefect nor MLflow."""
