// Writes enough rows to the new SQLite file in argv[2] to start the thread that copies its WAL, and waits for a copy.
import { statSync } from 'node:fs'
import { setTimeout as sleep } from 'node:timers/promises'
import { openSqlite } from 'unavez/sqlite'

const file = process.argv[2]
const store = await openSqlite(file, { create: true })
const sizeBefore = statSync(file).size
const row = { tenant: 't', revision: 1, open: false, body: Buffer.alloc(0), lifetime: 60_000 }
// These take far less of the WAL than would make the store copy it by itself.
await Promise.all(Array.from({ length: 5000 }, (_, number) => store.insert({ ...row, key: `k${number}` })))
for (let tries = 0; statSync(file).size === sizeBefore; tries++) {
  if (tries === 1000) throw new Error('No thread has copied the WAL')
  await sleep(20)
}
await store.close()
