"""Result delivery by C-STORE, STOW-RS or webhook, and study retrieval by WADO-RS."""
