"""The paper's human study: building it, hosting it, and scoring its ratings."""
