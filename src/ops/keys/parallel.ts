/** Enough calls for a store to commit them in groups, and few enough to leave room for the service's own. */
const AT_ONCE = 64

/** Gives the results in the order of the items. After a failure it starts no more, and waits for those under way. */
export async function inParallel<Item, Result>(
  items: readonly Item[],
  work: (item: Item, index: number) => Promise<Result>,
): Promise<Result[]> {
  const results: Result[] = new Array(items.length)
  const failures: unknown[] = []
  let next = 0
  async function takeTurns(): Promise<void> {
    while (next < items.length && failures.length === 0) {
      const index = next++
      try {
        results[index] = await work(items[index] as Item, index)
      } catch (error) {
        failures.push(error)
      }
    }
  }
  await Promise.all(Array.from({ length: Math.min(AT_ONCE, items.length) }, takeTurns))
  if (failures.length > 0) throw failures[0]
  return results
}
