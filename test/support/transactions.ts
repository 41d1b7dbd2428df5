import { openMemory } from '../../src/index.js'

/**
 * A memory store with transactions, whose client takes an effect to apply at the commit. As in a database, a rollback
 * does not stop a commit that is on its way. `aroundCommit(land)` decides when that lands, and what its sender hears.
 */
export function withTransactions(store = openMemory(), aroundCommit = (land) => land()) {
  async function begin() {
    const effects = []
    let write
    return {
      client: (effect) => effects.push(effect),
      async swap(row, expected) {
        const found = await store.get(row)
        if (found.row?.revision !== expected) return { written: false, ...found }
        write = () => store.swap(row, expected)
        return { written: true, now: found.now }
      },
      commit: () =>
        aroundCommit(async () => {
          if (!(await write()).written) throw new Error('The row has changed')
          for (const effect of effects) effect()
        }),
      async rollback() {},
    }
  }
  return { ...store, begin }
}
