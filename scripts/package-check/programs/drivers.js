// Uses the parts that rest on CommonJS packages, on absent drivers or on files of their own.
// Nothing listens on the port in argv[2], and argv[3] says whether the drivers are `absent` or `installed`.
import assert from 'node:assert/strict'
import { openMemory, openStore } from 'unavez'
import { startAdmin } from 'unavez/operator'

const DRIVERS = { postgres: 'pg', redis: '@redis/client', mongodb: 'mongodb', mysql: 'mysql2' }

async function main(port, drivers) {
  const opened = Object.entries(DRIVERS).map(([scheme, driver]) =>
    assert.rejects(
      openStore(`${scheme}://127.0.0.1:${port}/0`),
      new RegExp(drivers === 'absent' ? `not installed. Run: npm install ${driver}` : 'ECONNREFUSED'),
    ),
  )
  await Promise.all(opened)
  const admin = await startAdmin({ store: openMemory(), port: 0, token: 'a-token-for-the-package-check' })
  assert.match(await (await fetch(admin.url)).text(), /<html/)
  await admin.close()
}

main(process.argv[2], process.argv[3])
