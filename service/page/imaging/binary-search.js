/**
 * Return the index of the first element of `sorted` that is greater than `value`, or its length if there is none.
 * @param {ArrayLike<number>} sorted
 * @param {number} value
 */
export function findUpperBound(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low;
}
