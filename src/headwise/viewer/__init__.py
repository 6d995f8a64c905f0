"""Plain data in; an offline page, a file or safe text out."""
