/** A step's value and a defined operation's input are written once, however many writes the record takes. */
import { randomBytes } from 'node:crypto'
import pg from 'pg'
import { expect, onTestFinished, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { has } from '../../../harness/programs.js'
import { startStore } from '../../../harness/stores.js'
import { createOnce, openMemory } from '../../../src/index.js'
import { silent } from '../../support/http.js'
import { failing, onceWith, settled } from '../../support/once.js'
import { opened } from '../../support/stores.js'

const DAY = 86_400_000
const SECRETS = ['11'.repeat(32)]
const id = { tenant: 'shop', key: 'k' }
/** Text that does not compress. */
const textOf = (bytes) => randomBytes((bytes * 3) / 4).toString('base64')

function counting(store) {
  const written = { bytes: 0 }
  const write = (name) => (row, expected) => {
    written.bytes += row.body.length
    return store[name](row, expected)
  }
  return { written, store: { ...store, insert: write('insert'), swap: write('swap') } }
}

const bytesIn = async (store) =>
  (await store.list({ limit: 1000 })).rows.reduce((sum, { body }) => sum + body.length, 0)

test.skipIf(!has('postgres'))('100 steps with values of 10 KB take under 6 MB of WAL', async () => {
  const { url } = await startStore('postgres')
  const client = new pg.Client(url)
  await client.connect()
  onTestFinished(() => client.end())
  const { once } = onceWith({ store: await opened(url), resumable: true })
  const { lsn } = (await client.query('select pg_current_wal_insert_lsn() lsn')).rows[0]
  await once('k', {}, async ({ step }) => {
    for (let number = 0; number < 100; number++) await step(`step-${number}`, () => textOf(10_000))
  })
  await once.close()
  const { bytes } = (await client.query('select pg_current_wal_insert_lsn() - $1 bytes', [lsn])).rows[0]
  expect(Number(bytes)).toBeLessThan(6e6)
})

test('an input of 1 MB is written once, through 100 steps and a duplicate', async () => {
  const { store, written } = counting(openMemory())
  const { once } = onceWith({ store })
  const job = once.define('job', async ({ text }, { step }) => {
    for (let number = 0; number < 100; number++) await step(`step-${number}`, () => number)
    return text.length
  })
  const input = { text: textOf(1e6) }
  expect([await job('k', input), await job('k', input)]).toEqual([1e6, 1e6])
  expect(written.bytes).toBeLessThan(2e6)
})

test.each([[undefined], [SECRETS]])('they come back after years, and go when the key ends: %o', async (secrets) => {
  const { once, store, clock, keys } = onceWith({ secrets })
  const [input, value] = [textOf(300_000), textOf(300_000)]
  let effects = 0
  let then = failing()
  const job = once.define(
    'job',
    async (given, { step }) => {
      const charged = await step('charge', () => ++effects && value)
      await then()
      return given === input && charged === value
    },
    { backoff: '1h' },
  )
  await settled(job('k', input))

  // The process that purges has no secret.
  clock.ahead = 1000 * DAY
  const other = createOnce({ store, name: 'other', sweepInterval: 1, logger: silent })
  await new Promise((purged) => other.subscribe(({ call }) => call === 'purge' && purged()))
  await other.close()
  expect(await keys.stepValue(id, 'charge')).toBe(value)

  then = () => {}
  expect({ isWhole: await job('k', input), effects }).toEqual({ isWhole: true, effects: 1 })
  await until('its values are dropped', async () => (await bytesIn(store)) < 1000)
})

test('a large value from a verdict is kept apart too, and survives a change of secret', async () => {
  const first = onceWith({ resumable: true, secrets: SECRETS })
  const run = ({ once }) => settled(once('k', {}, ({ step }) => step('charge', failing())))
  await run(first)
  const value = textOf(100_000)
  await first.keys.resolve(id, { outcome: 'executed', value }, { by: 'ana', reason: 'asked' })
  const next = ['22'.repeat(32)]
  await onceWith({ store: first.store, secrets: [...next, ...SECRETS] }).keys.reencrypt(id)
  expect((await first.store.get(id)).row.body.length).toBeLessThan(1000)
  expect(await run(onceWith({ store: first.store, resumable: true, secrets: next }))).toBe(value)
})
