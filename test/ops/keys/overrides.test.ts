import { randomBytes } from 'node:crypto'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterAll, describe, expect, test } from 'vitest'
import { emptyStore } from '../../../harness/losses.js'
import { cleanUp, scratchFolder, until } from '../../../harness/processes.js'
import { initStore, isInstalled, STORE_KINDS, startServers } from '../../../harness/stores.js'
import { guarded } from '../../support/guarded.js'
import { latch, unavez } from '../../support/http.js'
import { quickOn } from '../../support/long.js'
import { onceWith, settled } from '../../support/once.js'
import { opened } from '../../support/stores.js'

const SIGNED = { by: 'ana', reason: 'checked' }
const K = { tenant: 'shop', key: 'k' }
const answering =
  (...statuses) =>
  (_operation, runs) =>
    new Response('own', { status: statuses[runs.length - 1] })
afterAll(cleanUp)

describe('force free', () => {
  test('lets the same request alone run again, with its operation id', async () => {
    const secrets = [randomBytes(32).toString('hex')]
    const { send, keys, runs } = guarded({ secrets }, answering(404, 201))
    await send('k')
    await keys.free(K, { ...SIGNED, dryRun: true })
    const afterDryRun = await send('k')
    const { key } = await keys.free(K, SIGNED)
    const [other, same] = [await send('k', '{"amount":1}'), await send('k')]
    expect({ afterDryRun: afterDryRun.status, other: other.status, same: same.status, runs }).toEqual({
      afterDryRun: 404,
      other: 422,
      same: 201,
      runs: [key.operationId, key.operationId],
    })
    expect(key.history).toMatchObject([{ type: 'freed', status: 404, ...SIGNED }])
  })

  test.each([200, 201, 303, 500])('never frees a key that ended with %i', async (status) => {
    const { send, keys } = guarded({}, answering(status))
    await send('k')
    expect(await keys.free(K, SIGNED)).toMatchObject({ done: false, refusal: 'not-freeable' })
  })

  test('refuses an erased key, a value, and a 4xx that followed a finished step', async () => {
    const afterStep = async ({ step }) =>
      step('charge', async () => 'ch_1').then(() => new Response('', { status: 404 }))
    const [erased, stepped, valued] = [
      guarded({}, answering(404)),
      guarded({}, afterStep, { resumable: true }),
      onceWith(),
    ]
    await Promise.all([erased.send('k'), stepped.send('k'), valued.once('k', {}, () => 404)])
    await erased.keys.erase(K, SIGNED)
    for (const { keys } of [erased, stepped, valued]) {
      expect(await keys.free(K, SIGNED)).toMatchObject({ refusal: 'not-freeable', key: { state: 'completed' } })
    }
  })

  test.each([
    ['before', { done: false, refusal: 'contradicted' }, 404],
    ['after', { done: true }, 201],
  ])('a late payment that is heard %s it keeps the key taken', async (when, freeing, status) => {
    const late = latch()
    const handler = (_operation, runs) =>
      runs.length === 1 ? late.then(() => new Response('paid', { status: 201 })) : new Response('', { status: 404 })
    const { send, keys, runs, events } = guarded({ timeout: 20 }, handler)
    const first = send('k')
    await until('it has timed out', async () => (await keys.get(K))?.state === 'unknown')
    await keys.resolve(K, { outcome: 'not-executed' }, { ...SIGNED, force: true })
    await send('k')
    const hear = () => late.open() ?? until('it is heard', () => events.some(({ type }) => type === 'contradiction'))
    if (when === 'before') await hear()
    expect(await keys.free(K, SIGNED)).toMatchObject(freeing)
    await Promise.all([hear(), first])
    expect({ retry: (await send('k')).status, runs: runs.length }).toEqual({ retry: status, runs: 2 })
  })
})

describe('mark taken', () => {
  test('refuses every request, of any service, namespace or account, until its retention ends', async () => {
    const { store, clock, keys, send, runs } = guarded()
    const others = [
      guarded({ store, name: 'other', namespace: 'other', repeatable: '1d' }),
      guarded({ store, name: 'accounts', tenantHeaders: ['account'], resumable: true }),
    ]
    expect((await keys.markTaken(K, { ...SIGNED, retention: '1d' })).key).toMatchObject({ markedTaken: true })
    const answers = [await send('k'), await send('k', '{}')]
    for (const other of others) answers.push(await other.send('k', '{}', { account: 'a1' }))
    expect({
      statuses: answers.map(({ status }) => status),
      runs: [runs, ...others.map((other) => other.runs)].flat(),
    }).toEqual({
      statuses: [409, 409, 409, 409],
      runs: [],
    })
    expect(await settled(onceWith({ store }).once('k', {}, () => 'ran'))).toMatchObject({ done: true })
    clock.ahead = 86_400_001
    expect((await send('k')).status).toBe(201)
  })

  test('takes a released key, and leaves any other as it is', async () => {
    const { send, keys } = guarded({}, answering(429, 201, 500))
    const results = {}
    for (const key of ['released', 'completed', 'unknown']) {
      await send(key)
      const { refusal } = await keys.markTaken({ tenant: 'shop', key }, SIGNED)
      results[key] = { refusal, retry: (await send(key)).status }
    }
    expect(results).toEqual({
      released: { refusal: undefined, retry: 409 },
      completed: { refusal: 'not-forgotten', retry: 201 },
      unknown: { refusal: 'not-forgotten', retry: 409 },
    })
  })

  for (const kind of STORE_KINDS) {
    test.skipIf(!isInstalled(kind))(
      `works from a file while ${kind} is stopped, and holds once the loss is accepted`,
      quickOn(['sqlite'], kind),
      async () => {
        const started = await startServers(kind)
        await initStore(started.url)
        const store = await opened(started.url)
        const [running, finish] = [latch(), latch()]
        const handler = async (_operation, runs) => {
          if (runs.length === 2) await (running.open() ?? finish)
          return new Response('paid', { status: 201 })
        }
        const { send, runs, events, guard } = guarded({ store }, handler)
        await send('forgotten')
        const underWay = send('under-way')
        await running
        await emptyStore(started)
        const whileStopped = await send('forgotten')

        await initStore(started.url)
        const file = join(scratchFolder(), 'paid.csv')
        writeFileSync(file, 'tenant,key\nshop,forgotten\nshop,under-way\n')
        const marked = await unavez([
          'keys',
          'mark-taken',
          '--from-csv',
          file,
          '--yes',
          '--reason',
          'restored',
          '--store',
          started.url,
        ])
        expect(marked).toMatchObject({ code: 0, stdout: expect.stringContaining('2 keys marked as taken.') })
        expect((await store.status()).stopped).toBeDefined()
        await store.acceptLoss(SIGNED)
        finish.open()
        expect({
          whileStopped: whileStopped.status,
          underWay: (await underWay).status,
          retry: (await send('forgotten')).status,
          runs: runs.length,
          contradictions: events.filter(({ type }) => type === 'contradiction'),
        }).toEqual({ whileStopped: 503, underWay: 201, retry: 409, runs: 2, contradictions: [] })
        await guard.close()
      },
    )
  }
})
