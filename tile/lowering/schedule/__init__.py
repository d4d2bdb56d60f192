"""Who does what and when: threads, roles, rings of stages and work in flight."""
