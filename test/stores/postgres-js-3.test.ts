/** postgres.js 3 sends whatever it is given, also on a connection that has left its transaction. */
import { randomUUID } from 'node:crypto'
import { drizzle } from 'drizzle-orm/postgres-js'
import postgres from 'postgres3'
import { beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { sql, startPostgres } from '../../harness/postgres.js'
import { until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { initStore } from '../../harness/stores.js'
import { withDrizzle, withPostgresJs } from '../../src/stores/orm/index.js'
import { openPostgres } from '../../src/stores/postgres/index.js'
import { latch } from '../support/http.js'
import { LONG } from '../support/long.js'
import { onceWith, settled } from '../support/once.js'

const insertOf = (key) => `insert into credits values ('${key}')`
const USES = {
  'by itself': {
    join: withPostgresJs,
    credit: (transaction, key) => transaction.unsafe(insertOf(key)),
    nest: (transaction, work) => transaction.savepoint(work),
  },
  'under Drizzle': {
    join: (store, client) => withDrizzle(store, drizzle(client)),
    credit: (transaction, key) => transaction.execute(insertOf(key)),
    nest: (transaction, work) => transaction.transaction(work),
  },
}

describe.skipIf(!has('postgres'))('postgres.js 3', LONG, () => {
  let url
  beforeAll(async () => {
    url = (await startPostgres()).url
    await initStore(url)
    await sql(url, 'create table credits (key text)')
  })
  const rowsOf = async (key) => (await sql(url, 'select from credits where key = $1', [key])).length

  describe.each(Object.entries(USES))('%s', (_name, { join, credit, nest }) => {
    /** With one connection, the next operation is sure to get the one that the last had. */
    async function opened() {
      const client = postgres(url, { max: 1, onnotice() {} })
      const store = await join(await openPostgres(url), client)
      onTestFinished(() => Promise.all([store.close(), client.end({ timeout: 0 })]))
      return (options = {}) => {
        const { once, info } = onceWith({ store, transaction: true, ...options })
        return {
          call: (key, work) => settled(once(key, {}, ({ transaction }) => work(transaction))),
          released: (key) => until('it is released', async () => (await info(key))?.state === 'released'),
        }
      }
    }

    test.each([
      ['in a savepoint', (tx, key, wait) => nest(tx, (inner) => wait.then(() => credit(inner, key)))],
      ['that was built in time', (tx, key, wait, query = credit(tx, key)) => wait.then(() => query)],
    ])('a query %s is refused after the timeout', async (_how, late) => {
      const [{ call, released }, key, finish] = [(await opened())({ timeout: 1000 }), randomUUID(), latch()]
      const first = call(key, (tx) => credit(tx, key).then(() => late(tx, key, finish)))
      await released(key)
      finish.open()
      expect({ first: await first, rows: await rowsOf(key) }).toEqual({ first: expect.any(Error), rows: 0 })
    })

    /** Runs an operation that is inside a savepoint, with one row, while `meanwhile` happens. */
    async function bystander({ call }, meanwhile) {
      const key = randomUUID()
      const work = (tx) => nest(tx, (inner) => credit(inner, key).then(meanwhile))
      const answer = await call(key, (tx) => work(tx).then(() => 'paid'))
      return { answer, rows: await rowsOf(key) }
    }

    test("a savepoint that fails after the timeout leaves the next operation's writes alone", async () => {
      const [calling, key, finish] = [await opened(), randomUUID(), latch()]
      const { call, released } = calling({ timeout: 1000 })
      const fail = () => finish.then(() => Promise.reject(new Error('late')))
      const first = call(key, (tx) => credit(tx, key).then(() => nest(tx, fail)))
      await released(key)
      const found = await bystander(calling(), () => Promise.all([finish.open(), first]))
      expect(found).toEqual({ answer: 'paid', rows: 1 })
    })

    test("work whose connection broke leaves the next operation's transaction alone", async () => {
      const [calling, key, wrote, finish] = [await opened(), randomUUID(), latch(), latch()]
      const first = calling().call(key, (tx) => credit(tx, key).then(() => Promise.all([wrote.open(), finish])))
      await wrote
      await sql(url, "select pg_terminate_backend(pid, 5000) from pg_stat_activity where state = 'idle in transaction'")
      const found = await bystander(calling(), () => Promise.all([finish.open(), first]))
      expect(found).toEqual({ answer: 'paid', rows: 1 })
    })
  })
})
