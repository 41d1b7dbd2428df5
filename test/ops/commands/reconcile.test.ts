import { randomBytes } from 'node:crypto'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterAll, describe, expect, test } from 'vitest'
import { cleanUp, scratchFolder } from '../../../harness/processes.js'
import { ALL_STORE_KINDS, isInstalled, startStore } from '../../../harness/stores.js'
import { guarded } from '../../support/guarded.js'
import { unavez } from '../../support/http.js'
import { LONG, quickOn } from '../../support/long.js'
import { failing, onceWith, settled } from '../../support/once.js'
import { opened } from '../../support/stores.js'

afterAll(cleanUp)

const SIGNED = { by: 'Ana', reason: 'The bank says so', force: true }
const quoted = (cell) => `"${cell.replaceAll('"', '""')}"`

/** A route and a `once` on one store, and the command. */
async function shop(kind = 'sqlite', options = {}) {
  const { url } = await startStore(kind)
  const store = await opened(url)
  const answer = async (_operation, _runs, request) =>
    Response.json({}, { status: Number(request.headers.get('status')) })
  const route = guarded({ store, ...options }, answer, {
    labels: (request) => ({ order: request.headers.get('order') }),
  })
  const { once } = onceWith({ store, timeout: 1000, grace: 0, ...options })
  const file = join(scratchFolder(), 'statement.csv')

  async function pay(key, status, headers = {}) {
    await route.send(key, '{}', { status, order: key, ...headers })
    return route.runs.at(-1)
  }
  /** Runs a step for each of these functions. A step's value is its reference. Gives the ids that they got. */
  async function steps(key, works, stepOptions = {}) {
    const ids = []
    const handler = async ({ step }) => {
      for (const [name, work] of Object.entries(works))
        await step(name, ({ id }) => ids.push(id) && work(), { reference: (value) => value, ...stepOptions })
    }
    await settled(once(key, {}, handler, { resumable: true }))
    return ids
  }
  /** Each line is an id, or an id and a note. */
  function reconcile(lines, ...flags) {
    const rows = lines.map((line) => ['Paid', ...[line].flat()].map(quoted).join())
    writeFileSync(file, ['Status,Our ID,Note', ...rows].join('\n'))
    const env = { UNAVEZ_SECRETS: flags.includes('--yes') ? (options.secrets ?? []).join() : '' }
    return unavez(['reconcile', file, '--store', url, '--match', 'our id', '--paid', 'Status=paid', ...flags], { env })
  }
  async function results(lines, ...flags) {
    const { stdout, stderr } = await reconcile(lines, '--json', ...flags)
    if (!stdout) throw new Error(stderr)
    return JSON.parse(stdout).map(({ result, key, step }) => [result, key, step].filter(Boolean).join(' '))
  }
  const revisions = async () => (await route.keys.list()).keys.map(({ revision }) => revision).sort()
  return { ...route, url, once, pay, steps, reconcile, results, revisions }
}

for (const kind of ALL_STORE_KINDS) {
  describe.skipIf(!isInstalled(kind))(`on ${kind}`, quickOn(['sqlite'], kind), () => {
    test('each paid line gets its result, and --settle acts on them once', async () => {
      const { pay, steps, reconcile, results, revisions, keys, info, send, runs } = await shop(kind)
      const [charge, transfer] = await steps('two', { charge: () => 'ch_1', transfer: failing() })
      const [twice] = await steps('twice', { charge: () => '7364893193130001' })
      await steps('shared', { hold: () => 'pi_1', capture: () => 'pi_1' })
      const doubt = await pay('doubt', 502)
      await pay('absent', 502)
      const lines = [
        [(await pay('paid', 201)).replaceAll('-', '').toUpperCase(), 'agrees paid'],
        [charge, 'agrees two charge'],
        [[transfer, 'tr_"9"\\'], 'settles two transfer'],
        [[doubt, '","admin":"$&'], 'settles doubt'],
        [twice, 'paid-twice twice charge'],
        ['7364893193130001', 'paid-twice twice charge'],
        [await pay('released', 429), 'contradicts released'],
        [await pay('rejected', 402), 'contradicts rejected'],
        [(await info('two')).operationId, 'ambiguous two'],
        ['pi_1', 'ambiguous shared'],
        ['2289.10', 'not-ours'],
        ['', 'not-ours'],
      ]
      const statement = lines.map(([line]) => line)
      const before = await revisions()
      expect(await results(statement)).toEqual(lines.map(([, result]) => result))
      const settle = ['--settle', '--status', '201', '--body', '{"id":"{{Note}}","again":{{ note }}}', '--by', 'Ana']
      const unasked = await reconcile(statement, ...settle)
      expect(unasked.stdout).toMatch(
        /paid-twice +2 .*1 key will be settled as executed at the step "transfer"\.\n1 key will be settled as executed with status 201\.\n3 keys will be marked/s,
      )
      expect(unasked.stderr).toMatch(/no terminal to ask on/)
      expect(await revisions()).toEqual(before)

      const { code, stdout } = await reconcile(statement, ...settle, '--yes', '--json')
      const first = { line: 2, match: statement[0], tenant: 'shop', key: 'paid', step: null, result: 'agrees' }
      expect([code, JSON.parse(stdout)[0]]).toEqual([1, first])
      const replay = await send('doubt', '{}', { order: 'doubt' })
      expect([replay.status, replay.json]).toEqual([201, { id: '","admin":"$&', again: '","admin":"$&' }])
      expect((await keys.stepValue({ tenant: 'shop', key: 'two' }, 'transfer')).id).toBe('tr_"9"\\')
      expect((await info('absent')).state).toBe('unknown')
      const contradicted = (await keys.list({ contradicted: true })).keys.map(({ key }) => key)
      expect(contradicted.sort()).toEqual(['rejected', 'released', 'twice'])
      const runsBefore = runs.length
      await pay('released', 201)
      expect(runs.length).toBe(runsBefore)

      await keys.markHandled({ tenant: 'shop', key: 'twice' }, SIGNED)
      const after = await revisions()
      const again = await results(statement, ...settle, '--yes')
      expect(again).toEqual(lines.map(([, result]) => result.replace('settles', 'agrees')))
      expect(await revisions()).toEqual(after)
    })
  })
}

test('against a key or a label, only plain work is settled', async () => {
  const { pay, steps, results } = await shop()
  await Promise.all([pay('a', 502), pay('b', 201), pay('b', 201, { tenant: 'other' }), pay('c', 429)])
  await steps('d', { charge: failing() })
  const lines = ['a', 'b', 'c', 'd', 'A']
  const [byKey, byTenantsKey, byLabel] = [
    await results(lines, '--against', 'key'),
    await results(lines, '--against', 'key', '--tenant', 'shop'),
    await results(lines, '--against', 'label:order'),
  ]
  expect({ byKey, byTenantsKey, byLabel }).toEqual({
    byKey: ['settles a', 'ambiguous', 'contradicts c', 'ambiguous d', 'not-ours'],
    byTenantsKey: ['settles a', 'agrees b', 'contradicts c', 'ambiguous d', 'not-ours'],
    byLabel: ['paid-twice a', 'ambiguous', 'contradicts c', 'not-ours', 'paid-twice a'],
  })
})

test('a replaced id contradicts, and with its successor it was paid twice', LONG, async () => {
  const { steps, results, store, info } = await shop()
  const renew = { reconcile: () => ({ outcome: 'not-executed', newId: true }) }
  const { once } = onceWith({ store, name: 'plain', timeout: 1000, grace: 0, sweepInterval: 50, ...renew })
  const [old] = await steps('step', { send: failing() }, renew)
  await settled(once('plain', {}, failing()))
  const plain = await info('plain')
  await expect.poll(async () => (await info('plain')).state, { timeout: 20_000 }).toBe('released')
  const [renewed] = await steps('step', { send: () => 'tr_1' }, renew)
  const next = await once('plain', {}, ({ id }) => id)
  expect(await results([old, plain.operationId])).toEqual(['contradicts step send', 'contradicts plain'])
  expect(await results([old, renewed, plain.operationId, next])).toEqual([
    ...Array(2).fill('paid-twice step send'),
    ...Array(2).fill('paid-twice plain'),
  ])
})

test('a doubt that a cancel closed is contradicted, and stays cancelled', async () => {
  const { once, results, info, url } = await shop()
  const ids = []
  const send = once.define('send', (_input, { step }) => step('send', ({ id }) => ids.push(id) && failing()()))
  await settled(send('k', {}))
  await send.cancel('k', { reason: 'Put right by hand', undo: false })
  expect(await results(ids, '--settle', '--yes')).toEqual(['contradicts k send'])
  const { state, history } = await info('k')
  expect([state, history.at(-1)]).toMatchObject(['cancelled', { type: 'contradiction', step: 'send' }])
  const { stdout } = await unavez(['keys', 'show', 'k', '--store', url])
  expect(stdout).toMatch(/A statement says that the step "send" was paid.*Line 2 of the statement/)
})

test('a decline that was paid after all keeps its order, and cannot be forced free', async () => {
  const { store, keys, reconcile, results } = await shop()
  const { send, runs } = guarded({ store }, () => new Response(null, { status: 402 }), { unique: () => 7 })
  await send('visa')
  await reconcile(runs, '--settle', '--yes', '--by', 'Ana')
  expect((await send('amex', '{"card":2}')).code).toBe('IDEMPOTENCY_DUPLICATE')
  expect(await keys.free({ tenant: 'shop', key: 'visa' }, SIGNED)).toMatchObject({ done: false })
  expect(await results(runs)).toEqual(['contradicts visa'])
})

test("one run settles a key's doubt and marks its double", LONG, async () => {
  const { steps, results, info } = await shop()
  const [charge, transfer] = await steps('k', { charge: () => 'ch_1', transfer: failing() })
  await results([charge, 'ch_1', transfer], '--settle', '--body', '{{Our ID}}', '--yes')
  const { state, history } = await info('k')
  expect([state, ...history.map(({ type }) => type)]).toEqual([
    'paused',
    'unknown',
    'verdict',
    'paused',
    'contradiction',
  ])
})

test('a missing result or secret is an error, and changes nothing', LONG, async () => {
  const { pay, reconcile, revisions } = await shop('sqlite', { secrets: [randomBytes(32).toString('base64')] })
  const [paid, doubt] = [await pay('paid', 201), await pay('doubt', 502)]
  const before = await revisions()
  expect((await reconcile([paid])).stderr).toMatch(/secret/)
  expect((await reconcile([paid, doubt], '--settle', '--yes')).stderr).toMatch(/line 3: .* give --status N --body/)
  expect((await reconcile([doubt], '--settle', '--body', '{"id":"{{Ref}}"}')).stderr).toMatch(
    /no column is named Ref\. Its columns are: Status, Our ID, Note\./,
  )
  expect(await revisions()).toEqual(before)
  expect((await reconcile([paid, doubt], '--yes')).code).toBe(0)
})
