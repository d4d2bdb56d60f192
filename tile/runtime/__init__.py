"""Everything between a call and the device: kernel objects, caches, launches and tuning."""
