/** A change of naming reaches every process through the store's fence. */
import { afterAll, describe, expect, onTestFinished, test } from 'vitest'
import { cleanUp } from '../../harness/processes.js'
import { ALL_STORE_KINDS, isInstalled, startStore } from '../../harness/stores.js'
import { encodeNote, noteTenant } from '../../src/engine/storage/notes.js'
import { createOnce, openMemory } from '../../src/index.js'
import { silent } from '../support/http.js'
import { quickOn } from '../support/long.js'
import { opened, row } from '../support/stores.js'

afterAll(cleanUp)

const NAMINGS = noteTenant('namings')

/** Each call to the store goes through `around`. */
function through(store, around) {
  const calls = ['insert', 'swap', 'get'].map((call) => [
    call,
    (id, expected) => around(id, () => store[call](id, expected), call),
  ])
  return { ...store, ...Object.fromEntries(calls) }
}

const withNoFence = (store) => through(store, async (_id, perform) => ({ ...(await perform()), fence: undefined }))

/** A process of one service. A call gives the name of the process that ran its key. */
function processOn(store, name, namespace?, runs = []) {
  const once = createOnce({ store, name: 'payouts', namespace, logger: silent })
  onTestFinished(() => once.close())
  const work = (key) => () => {
    runs.push(key)
    return name
  }
  return (key) => once(key, {}, work(key), { tenant: 'shop' })
}

describe.each([
  ['a fence', (store) => store],
  ['no fence', withNoFence],
])('on a store with %s', (_name, wrap) => {
  test('an old process finds a key at once that was made under a new naming', async () => {
    const store = wrap(openMemory())
    const [old, fresh] = [processOn(store, 'old'), processOn(store, 'new', 'eu')]
    expect([await old('a'), await fresh('b'), await old('b'), await fresh('a')]).toEqual(['old', 'new', 'new', 'old'])
  })
})

test('a naming whose process died before it raised the fence is fenced by the next', async () => {
  const store = openMemory()
  const old = processOn(store, 'old')
  await old('a')
  const dying = through(store, async (write, perform) => {
    if (!write.raisesFence) return perform()
    await store.insert({ ...write, raisesFence: false })
    throw new Error('killed')
  })
  await expect(processOn(dying, 'dying', 'eu')('b')).rejects.toThrow()
  expect([await processOn(store, 'new', 'eu')('c'), await old('c')]).toEqual(['new', 'new'])
})

test('a naming that the store has lost is noted and fenced again', async () => {
  const [original, restored] = [openMemory(), openMemory()]
  let current = original
  const store = {
    ...original,
    get: (id) => current.get(id),
    insert: (write) => current.insert(write),
    swap: (write, expected) => current.swap(write, expected),
  }
  const fresh = processOn(store, 'new', 'eu')
  await fresh('a')
  current = restored
  // To accept a loss moves the fence to where it has never been.
  for (const key of ['1', '2', '3']) await restored.insert(row(key, { raisesFence: true }))
  const old = processOn(store, 'old')
  expect([await old('b'), await fresh('c'), await old('c')]).toEqual(['old', 'new', 'new'])
})

test('a note of version 0.2.0 still counts', async () => {
  const store = openMemory()
  await processOn(store, 'new', 'eu')('a')
  const { row: note } = await store.get({ tenant: NAMINGS, key: 'payouts' })
  await store.swap(row('payouts', { tenant: NAMINGS, body: encodeNote({ '@eu': Date.now() }) }), note.revision)
  expect(await processOn(store, 'old')('a')).toBe('new')
})

test('under a steady naming the note is left alone, and a process that starts raises no fence', async () => {
  const store = openMemory()
  await processOn(store, 'first', 'eu')('a')
  const calls = []
  const counted = through(store, (id, perform, call) => {
    if (id.tenant === NAMINGS) calls.push(call)
    return perform()
  })
  const pay = processOn(counted, 'second', 'eu')
  await Promise.all(['b', 'c', 'd'].map(pay))
  for (const key of ['e', 'f', 'a']) await pay(key)
  expect(calls).toEqual(['get'])
})

for (const kind of ALL_STORE_KINDS) {
  test.skipIf(!isInstalled(kind))(
    `${kind}: no key runs twice while a new naming starts beside the old`,
    { ...quickOn(['sqlite'], kind), timeout: 120_000 },
    async () => {
      const [{ url }, runs] = [await startStore(kind), []]
      const old = processOn(await opened(url), 'old', undefined, runs)
      const fresh = processOn(await opened(url), 'new', 'eu', runs)
      await old('before')
      const keys = Array.from({ length: 30 }, (_, index) => `k${index}`)
      // Two that race may each give way to the other, and hear that the key is running.
      await Promise.allSettled(keys.flatMap((key) => [fresh(key), old(key)]))
      expect([await fresh('after'), await old('after'), await fresh('before')]).toEqual(['new', 'new', 'old'])
      for (const key of keys) expect(await old(key)).toBe(await fresh(key))
      expect(runs.toSorted()).toEqual(['after', 'before', ...keys].toSorted())
    },
  )
}
