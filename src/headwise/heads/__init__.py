"""The heads of whole models: survey, observe, edit and attribute."""
