/** Gateways with two tenant settings on one store. Its clock stands still, so nothing here can depend on time. */
import { expect, onTestFinished, test } from 'vitest'
import { noteTenant } from '../../src/engine/storage/notes.js'
import { loadSettings } from '../../src/gateway/config.js'
import { startGateway } from '../../src/gateway/gateway.js'
import { openMemory } from '../../src/index.js'
import { post, silent, startUpstream } from '../support/http.js'

const OLD = { tenant: 'fixed:old' }
const NEW = { tenant: 'fixed:new', previousTenants: ['fixed:old'] }
const ROLLED_BACK = { tenant: 'fixed:old', previousTenants: ['fixed:new'] }
const SUPERSEDED = 'GATEWAY_SUPERSEDED'

async function fleet() {
  const upstream = await startUpstream()
  const store = openMemory({ now: () => 1_800_000_000_000 })
  async function start(flags, through = store) {
    const gateway = await startGateway(
      loadSettings({ upstream: upstream.url, port: '0', ...flags }, {}),
      through,
      silent,
    )
    onTestFinished(() => gateway.close())
    return async (key) => {
      const { status, replayed, code } = await post(gateway.url, key)
      return status === 201 ? (replayed ? 'replay' : 'run') : code
    }
  }
  return { store, start }
}

test('the old gateway runs nothing once the new one has', async () => {
  const { start } = await fleet()
  const [old, fresh] = [await start(OLD), await start(NEW)]
  expect([await old('a'), await fresh('b'), await old('b'), await fresh('a')]).toEqual([
    'run',
    'run',
    SUPERSEDED,
    'replay',
  ])
})

test('a take-over whose gateway died before it raised the fence is finished by the next', async () => {
  const { start, store } = await fleet()
  const old = await start(OLD)
  await old('a')
  const swap = (write, expected) =>
    write.raisesFence ? Promise.reject(new Error('killed')) : store.swap(write, expected)
  const dying = await start(NEW, { ...store, swap })
  expect([await dying('b'), await old('c')]).toEqual(['IDEMPOTENCY_STORE_UNAVAILABLE', 'run'])
  const fresh = await start(NEW)
  expect([await fresh('d'), await old('d'), await fresh('c')]).toEqual(['run', SUPERSEDED, 'replay'])
})

test('after a roll-back, a gateway that was never told of the other setting still runs nothing', async () => {
  const { start } = await fleet()
  const [old, fresh] = [await start(OLD), await start(NEW)]
  await old('a')
  await fresh('b')
  const back = await start(ROLLED_BACK)
  expect([await back('c'), await old('b'), await back('b')]).toEqual(['run', SUPERSEDED, 'replay'])
})

test('a gateway whose setting is forgotten stands down', async () => {
  const { start } = await fleet()
  const old = await start(OLD)
  await old('a')
  const fresh = await start({ tenant: 'fixed:new', forgetTenants: ['fixed:old'] })
  expect([await fresh('b'), await old('b')]).toEqual(['run', SUPERSEDED])
})

test('under a steady setting, a key costs its two writes and nothing else', async () => {
  const { start, store } = await fleet()
  const calls = []
  const counted = { ...store }
  for (const call of ['get', 'insert', 'swap']) {
    counted[call] = (id, expected) => {
      calls.push(`${call} ${id.key}`)
      return store[call](id, expected)
    }
  }
  const pay = await start(OLD, counted)
  await pay('a')
  calls.length = 0
  await pay('b')
  expect(calls).toEqual(['insert b', 'swap b'])
})

test('once the store has lost the note, the gateway serves on, and its next key holds the setting again', async () => {
  const { start, store } = await fleet()
  const pay = await start(OLD)
  await pay('a')
  const { row } = await store.get({ tenant: noteTenant('gateway'), key: 'tenants' })
  await store.swap({ ...row, lifetime: 0, raisesFence: true }, row.revision)
  await store.purge(10)
  expect(await pay('b')).toBe('run')
  await expect(start({ tenant: 'fixed:new' })).rejects.toThrow('--previous-tenant fixed:old')
})

test('a store that no older version has used is not searched for its keys', async () => {
  const { start, store } = await fleet()
  const queries = []
  const list = (query) => {
    queries.push(query)
    return store.list(query)
  }
  await start(OLD, { ...store, list })
  expect(queries.filter(({ keysOnly }) => keysOnly)).toEqual([])
})
