"""What a user can set, how it is checked, and what is chosen where they set nothing."""
