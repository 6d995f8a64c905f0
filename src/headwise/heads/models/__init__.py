"""What survey, observe, edit and attribute share: a model, its layers and its inputs."""
