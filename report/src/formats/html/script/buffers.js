// Arrays that each drawing uses again. For a million stacks, new memory would take longer than the sums do.

/** @type {Map<string, Float64Array>} */
const buffers = new Map();

/** An array of zeros, which is valid until one of the same name is asked for. @param {string} name @param {number} length */
export function zeros(name, length) {
  const known = buffers.get(name);
  const buffer = known?.length === length ? known.fill(0) : new Float64Array(length);
  buffers.set(name, buffer);
  return buffer;
}
