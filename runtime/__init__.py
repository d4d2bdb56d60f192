"""Everything between a call and the device: kernel objects, caches, launches and tuning."""

from tile.runtime.aliases import install_aliases

install_aliases()
