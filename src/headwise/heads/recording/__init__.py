"""One pass of a model, recorded layer by layer, and what a survey computes from that."""
