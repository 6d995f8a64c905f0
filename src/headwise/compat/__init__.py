"""Drop-ins that keep other libraries' signatures and conventions."""
