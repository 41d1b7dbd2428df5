// Runs the store suite on a new SQLite file, which must also tell a lock that it can wait for from a failure.
import { openSqlite } from 'unavez/sqlite'
import { storeSuite } from 'unavez/store-suite'

const file = process.argv[2]
const store = await openSqlite(file, { create: true })
for (const { run } of storeSuite) await run(store)

const { DatabaseSync } = await import('node:sqlite')
const rival = new DatabaseSync(file)
rival.exec('begin immediate')
setTimeout(() => rival.exec('rollback'), 100)
await store.insert({
  tenant: 't',
  key: 'behind a lock',
  revision: 1,
  open: false,
  body: Buffer.alloc(0),
  lifetime: 1000,
})
await store.close()
