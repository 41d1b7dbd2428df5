// A store of your own, with the suite that it must pass.
import { openMemory } from 'unavez'
import { createIdentity, storeOn } from 'unavez/store-kit'
import { storeSuite } from 'unavez/store-suite'

let now = Date.now()
const rows = openMemory({ now: () => now })
const apply = async ({ id, write, expected }) => {
  if (!write) return { written: false, ...(await rows.get(id)) }
  return expected === undefined ? rows.insert(write) : rows.swap(write, expected)
}
const driver = {
  lanes: 1,
  async commit({ conditions, calls }) {
    now = Date.now()
    for (const { id, least, most } of conditions) {
      const { row } = await rows.get(id)
      if (!row || row.revision < least || row.revision > most) return 'refused'
    }
    return { now, answers: await Promise.all(calls.map(apply)) }
  },
  list: rows.list,
  purge: rows.purge,
  close: rows.close,
}

await createIdentity(driver) // only where a store is being created
const store = await storeOn(driver)
for (const { name, run } of storeSuite) await run(store).catch((cause) => Promise.reject(new Error(name, { cause })))
await store.close()
console.log('passed') // passed
