"""The real driver. Nothing else imports NVIDIA's bindings."""
