const express = require('express')
const { createGuard, createOnce, OnceError, openMemory, openStore } = require('unavez')
const { idempotent } = require('unavez/express')
const { crashEverywhere, send } = require('unavez/testing')

const order = { headers: { 'Idempotency-Key': 'k' }, json: { total: 100 } }

function createShop(store, effects) {
  const guard = createGuard({ store })
  const checkout = async (req, res) => {
    await guard.operationOf(req).step('charge', () => effects.push('charge'))
    res.status(201).json(req.body)
  }
  const app = express().post('/', idempotent(guard, { tenant: 'shop', resumable: true }, express.json(), checkout))
  return { app, guard }
}

test('every entry loads', () => {
  expect(require('./all.cjs').length).toBeGreaterThan(10)
})

test('a POST on SQLite is replayed', async () => {
  const effects = []
  const { app, guard } = createShop(() => openStore('sqlite:jest.db', { create: true }), effects)
  await send(app, '/', order)
  const replay = await send(app, '/', order)
  await guard.close()
  expect({ effects, body: await replay.text() }).toEqual({ effects: ['charge'], body: '{"total":100}' })
})

test("values and inputs that Node makes outside Jest's sandbox are stored and compared", async () => {
  const once = createOnce({ store: openMemory(), tenant: 'queue' })
  const value = { bytes: new TextEncoder().encode('a'), parsed: await Response.json({ a: [1] }).json() }
  const stored = await once('k', value, () => value)
  expect({ bytes: [...stored.bytes], a: stored.parsed.a[0] }).toEqual({ bytes: [97], a: 1 })
  await expect(once('k', 'another input', () => 1)).rejects.toBeInstanceOf(OnceError)
  await once.close()
})

test('a handler is crashed at every point', async () => {
  const effects = []
  const start = (store) => createShop(store, effects).app
  expect(await crashEverywhere({ start, call: (app) => app.request('/', order), effects })).toHaveLength(8)
})
