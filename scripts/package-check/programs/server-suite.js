// Runs the store suite on a new store at the URL in argv[2].
import { openStore } from 'unavez'
import { storeSuite } from 'unavez/store-suite'

const store = await openStore(process.argv[2], { create: true })
for (const { run } of storeSuite) await run(store)
await store.close()
