"""What only a real GPU can show. All of it is skipped without one."""
