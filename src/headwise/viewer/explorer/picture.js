// An input image, and the colours of a query's weights on its patches.

// Even white becomes darker than a strong patch on black.
const DIMMED = { floor: 24, range: 0.36, colour: 0.5 };

/** The image on a canvas: as it is, or dimmed to lie under its weights. */
function pictureCanvas({ pixels: { shape, values } }, dimmed) {
  const [height, width] = shape;
  const canvas = element("canvas", { width, height });
  const image = new ImageData(width, height);
  for (let i = 0; i < width * height; i++) {
    const rgb = values.subarray(3 * i, 3 * i + 3);
    const grey = (rgb[0] + rgb[1] + rgb[2]) / 3;
    const dim = (value) => DIMMED.floor + DIMMED.range * (grey + DIMMED.colour * (value - grey));
    image.data.set(dimmed ? rgb.map(dim) : rgb, 4 * i);
    image.data[4 * i + 3] = 255;
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

/** Each patch's colour. The class token often takes most of the weight, so it is not on their scale. */
function patchColours(row, { first }) {
  const weights = row.values.subarray(first);
  const peak = largest(weights);
  return Array.from(
    weights,
    (weight) => `rgb(255 221 0 / ${(0.85 * strength(weight, peak)).toFixed(2)})`,
  );
}
