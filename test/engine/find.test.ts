import { randomUUID } from 'node:crypto'
import { afterAll, describe, expect, test } from 'vitest'
import { cleanUp } from '../../harness/processes.js'
import { ALL_STORE_KINDS, isInstalled, startStore } from '../../harness/stores.js'
import { openMemory } from '../../src/index.js'
import { guarded } from '../support/guarded.js'
import { quickOn } from '../support/long.js'
import { failing, onceWith, settled } from '../support/once.js'
import { opened } from '../support/stores.js'

const DAY = 86_400_000
const bare = (id) => id.replaceAll('-', '').toUpperCase()
const found = (key, step?) => ({ tenant: 'shop', key, step })

afterAll(cleanUp)

/** Completes a key with one step for each of these references, and gives the steps' ids. */
async function payWith(once, key, references) {
  const ids = []
  const pay = once.define(`pay ${randomUUID()}`, async (_input, { step }) => {
    for (const [at, reference] of references.entries())
      await step(`step-${at}`, ({ id }) => ids.push(id), { reference: () => reference })
  })
  await pay(key, {})
  return ids
}

for (const kind of ALL_STORE_KINDS) {
  describe.skipIf(!isInstalled(kind))(`on ${kind}`, quickOn(['sqlite'], kind), () => {
    test('a key is found by each of its ids while it runs, while it waits and once it has ended', async () => {
      const { once, info } = onceWith({ store: await opened((await startStore(kind)).url) })
      const [ids, whileRunning] = [[], []]
      const pay = once.define('pay', async (_input, { step, waitFor }) => {
        for (let at = 0; at < 40; at++) {
          const work = async ({ id }) => ids.push(id) && whileRunning.push(await once.find(id))
          await step(`step-${at}`, work, { reference: () => `Ref-${at}` })
        }
        await waitFor('paid', { timeout: '1d' })
      })
      await settled(pay('k', {}))
      const expected = ids.map((_, at) => found('k', `step-${at}`))
      expect(whileRunning).toEqual(expected)

      for (const state of ['waiting', 'completed']) {
        await expect.poll(async () => (await info()).state, { timeout: 20_000 }).toBe(state)
        expect(await once.find(bare((await info()).operationId))).toEqual(found('k'))
        for (const at of [0, 20, 39]) {
          for (const text of [ids[at], bare(ids[at]), `Ref-${at}`, `REF${at}`])
            expect(await once.find(text)).toEqual(expected[at])
        }
        await pay.signal('k', 'paid', true)
      }
      for (const text of [randomUUID(), 'k', 'Ref-40', '', '-']) expect(await once.find(text)).toBeUndefined()
    })
  })
}

test('plain work is found while it runs, even if it ends in the middle of the search', async () => {
  const memory = openMemory()
  let beforeScan
  const list = async (query) => {
    if (query.untallied) await beforeScan?.()
    return memory.list(query)
  }
  const { once } = onceWith({ store: { ...memory, list }, background: false })
  let [id, finish] = []
  const running = once('k', {}, (operation) => new Promise((resolve) => ([id, finish] = [operation.id, resolve])))
  await expect.poll(() => id).toBeDefined()
  expect(await once.find(id)).toEqual(found('k'))
  beforeScan = () => finish(1) ?? running
  expect(await once.find(id)).toEqual(found('k'))
})

test('a search reads no waiting key but the one that it finds', async () => {
  const memory = openMemory()
  const read = []
  const list = async (query) => {
    const page = await memory.list(query)
    read.push(...page.rows.map(({ key }) => key))
    return page
  }
  const { once } = onceWith({ store: { ...memory, list }, background: false })
  const pay = once.define('pay', async (order, { step, waitFor }) => {
    await step('charge', () => order, { reference: (value) => `ch_${value}` })
    await waitFor('paid', { timeout: '1d' })
  })
  for (let order = 0; order < 20; order++) await settled(pay(`k${order}`, order))
  read.length = 0
  expect([await once.find('ch_7'), await once.find('00000000-0000-4000-8000-000000000000')]).toEqual([
    found('k7', 'charge'),
    undefined,
  ])
  expect(read).toEqual(['k7'])
})

test('it never guesses between references', async () => {
  const { once } = onceWith()
  await payWith(once, 'a', ['shared', 'pi_1', 'pi_1', 'ch_aB', 'INV-1-23'])
  await payWith(once, 'b', ['shared', 'ch_Ab'])
  await expect(once.find('shared')).rejects.toThrow(/2 keys have this reference/)
  await expect(once.find('CH_AB')).rejects.toThrow(/2 keys/)
  expect(await once.find('pi_1')).toEqual(found('a'))
  expect(await once.find('ch_Ab')).toEqual(found('b', 'step-1'))
  expect(await once.find('INV-12-3')).toBeUndefined()
  await expect(once.find(undefined)).rejects.toThrow(/find needs an operation id/)
})

test("it finds only its own service's keys, under the tenant that a caller would give", async () => {
  const store = openMemory()
  const [ours, theirs] = ['ours', 'theirs'].map(
    (name) => onceWith({ store, name, namespace: name, tenant: 'a|b' }).once,
  )
  const [id] = await payWith(ours, 'k', ['ch_1'])
  await payWith(theirs, 'other', ['ch_1'])
  expect(await ours.find('ch_1')).toEqual({ tenant: 'a|b', key: 'k', step: 'step-0' })
  expect(await theirs.find(id)).toBeUndefined()
})

test('an id that a verdict has replaced is still found', async () => {
  const { once, clock } = onceWith()
  const ids = []
  const reconcile = () => ({ outcome: 'not-executed', newId: true })
  const send = (work, step) => step('send', ({ id }) => ids.push(id) && work(), { reconcile })
  const pay = (work) => settled(once('k', {}, ({ step }) => send(work, step), { resumable: true }))
  await pay(failing())
  clock.ahead = DAY
  await pay(() => 1)
  expect(new Set(ids).size).toBe(2)
  for (const id of ids) expect(await once.find(id)).toEqual(found('k', 'send'))
})

describe('a released key', () => {
  /** Sends one request for each status, each with another body. Gives which of their ids are found 89 days later. */
  async function foundLater(...statuses) {
    const answer = (_operation, runs) => new Response('', { status: statuses[runs.length - 1] })
    const { guard, send, runs, clock, store } = guarded({}, answer)
    for (const at of statuses.keys()) await send('k', `{"amount":${at}}`)
    expect(await guard.find(runs[0])).toEqual(found('k'))
    clock.ahead = 89 * DAY
    await store.purge(100)
    return Promise.all(runs.map(async (id) => (await guard.find(id)) !== undefined))
  }

  test('stays findable for the whole retention, whatever comes after it', async () => {
    expect(await foundLater(429)).toEqual([true])
    expect(await foundLater(429, 401)).toEqual([true, true])
    expect(await foundLater(429, 401, 401)).toEqual([true, true, true])
    expect(await foundLater(429, 201)).toEqual([true, true])
  })

  test('lasts only a day if its caller never logged in, however often it tried', async () => {
    expect(await foundLater(401)).toEqual([false])
    expect(await foundLater(401, 401, 401)).toEqual([false, false, false])
  })
})
