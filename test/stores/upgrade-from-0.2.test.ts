/**
 * What the released 0.2.0 wrote before it was killed, and what this version makes of it. Both are driven only through
 * the package's exports and the command, so that these tests hold for any layout of the store.
 */
import { createHash, randomBytes, randomUUID } from 'node:crypto'
import { writeFileSync } from 'node:fs'
import { createServer } from 'node:http'
import { join } from 'node:path'
import { json } from 'node:stream/consumers'
import { afterAll, beforeAll, describe, expect, test } from 'vitest'
import { CLI, cleanUp, Process, ROOT, scratchFolder, until } from '../../harness/processes.js'
import { releasedVersion } from '../../harness/released.js'
import { ALL_STORE_KINDS, isInstalled, startServers } from '../../harness/stores.js'
import { matchesFor } from '../../src/engine/find.js'
import { createParts } from '../../src/engine/parts.js'
import { createKeys, openStore } from '../../src/index.js'
import { listenOn, post, run, silent } from '../support/http.js'
import { quickOn } from '../support/long.js'

const secrets = [randomBytes(32).toString('base64')]
const SERVICES = { clear: {}, sealed: { secrets }, spaced: { namespace: 'spaced' } }
/** A large value is more than a key's own row keeps, and a large result takes several rows. */
const SIZES = { small: 10, large: 100_000 }
const VARIANTS = ['clear small', 'clear large', 'sealed small', 'sealed large', 'spaced small']

/**
 * `faults` are what the provider does to 0.2.0, and `state` is how that leaves the key. A `gate` is between steps.
 * `verdict` is what a person must say before the key can go on.
 */
const PLAIN = {
  completed: { state: 'completed' },
  released: { state: 'released', faults: { pay: 'refused' } },
  paid: { state: 'unknown', faults: { pay: 'answer-lost' }, verdict: 'executed' },
  unpaid: { state: 'unknown', faults: { pay: 'request-lost' }, verdict: 'not-executed' },
  killed: { state: 'unknown', faults: { pay: 'hangs' }, verdict: 'executed' },
}
const STEPS = {
  completed: { state: 'completed' },
  refused: { state: 'paused', faults: { send: 'refused' } },
  'killed-between': { state: 'paused', faults: { 'gate send': 'hangs' } },
  caught: { state: 'paused', faults: { charge: 'declined', send: 'refused' } },
  paid: { state: 'unknown', faults: { charge: 'answer-lost' }, verdict: 'executed' },
  unpaid: { state: 'unknown', faults: { charge: 'request-lost' }, verdict: 'not-executed' },
  'killed-inside': { state: 'unknown', faults: { charge: 'hangs' }, verdict: 'executed' },
  reconciled: { state: 'unknown', faults: { charge: 'answer-lost' }, settledBy: 'reconcile' },
  repeated: { state: 'unknown', faults: { charge: 'request-lost' }, settledBy: 'repeatable' },
}
const WAYS = {
  'http/plain': PLAIN,
  'once/plain': PLAIN,
  'http/steps': STEPS,
  'once/steps': STEPS,
  'defined/steps': STEPS,
  'started/steps': { queued: { state: 'paused', faults: { 'gate hold': 'hangs' } } },
}

/** Text that follows from its seed, and that no compression makes small. */
const noise = (seed, size) => createHash('shake256', { outputLength: size }).update(seed).digest('base64')

const CASES = VARIANTS.flatMap((variant) => {
  const [service, size] = variant.split(' ')
  return Object.entries(WAYS).flatMap(([way, scenarios]) =>
    Object.entries(scenarios).map(([name, scenario]) => {
      const key = `${service}-${size}-${way.replace('/', '-')}-${name}`
      return {
        faults: {},
        ...scenario,
        key,
        tenant: service === 'spaced' ? 'shop|@spaced' : 'shop',
        path: `/${service}/${way}`,
        size: SIZES[size],
        order: { reference: key, settledBy: scenario.settledBy, note: noise(key, SIZES[size]) },
        hasSteps: way.endsWith('steps'),
        isDefined: /^(defined|started)/.test(way),
        isHttp: way.startsWith('http'),
      }
    }),
  )
})
const caseOf = (key) => CASES.find((each) => each.key === key)
const hangs = ({ faults }) => Object.values(faults).includes('hangs')
/** Large values would bury the difference that a failure shows. */
const brief = (value) =>
  JSON.parse(JSON.stringify(value), (_name, text) =>
    typeof text === 'string' && text.length > 999 ? noise(text, 12) : text,
  )

/** It never deduplicates, so a second run shows. Until it is mended, a key that has met its fault gets no further. */
async function startProvider() {
  const provider = { calls: [], stopped: new Set(), isMended: false }
  const server = createServer(async (req, res) => {
    const reply = (body) => res.end(JSON.stringify(body))
    // The gateway's health check.
    if (req.url === '/') return res.end()
    if (req.url === '/gateway') {
      const key = req.headers['idempotency-key']
      const [, status] = /-(\d+)$/.exec(key)
      provider.calls.push({ key, id: req.headers['idempotency-operation-id'] })
      return res.writeHead(provider.isMended ? 201 : Number(status)).end(randomUUID())
    }
    const { key, name, id } = await json(req)
    const { faults, size } = caseOf(key)
    const fault = provider.isMended ? undefined : faults[req.url === '/gate' ? `gate ${name}` : name]
    if (req.url === '/find') return reply({ value: noise(id, size) })
    if (req.url === '/gate' && !provider.isMended && provider.stopped.has(key)) return reply({ error: 'stopped' })
    if (req.url === '/effect')
      provider.calls.push({ key, name, id, isPaid: [undefined, 'answer-lost', 'hangs'].includes(fault) })
    if (fault && fault !== 'declined') provider.stopped.add(key)
    if (fault !== 'hangs') reply(fault ? { error: fault } : { value: id && noise(id, size) })
  })
  return Object.assign(provider, {
    url: await listenOn(server),
    callsOf: (key) => provider.calls.filter((call) => call.key === key),
    close: () => server.close().closeAllConnections(),
  })
}

/** The programs of the package in `folder`, on one store. */
function versionAt(folder, store, provider) {
  const cli = folder === ROOT ? CLI : join(folder, 'dist/cli/main.js')
  async function start(args) {
    const child = new Process(process.execPath, args, { env: { TMPDIR: scratchFolder() } })
    return { url: await child.printed(/listening on (http:[\d./:]+)["\n]/), kill: () => child.kill() }
  }
  async function command(...args) {
    const env = { UNAVEZ_SECRETS: secrets.join() }
    const { code, stdout, stderr } = await run(process.execPath, [cli, ...args, '--store', store], { env })
    if (code !== 0) throw new Error(`unavez ${args.join(' ')} failed: ${stderr}`)
    return stdout
  }
  return {
    command,
    list: async (...filter) => JSON.parse(await command('keys', 'list', '--json', ...filter)),
    startService: () =>
      start([
        join(ROOT, 'test/fixtures/any-version-service.js'),
        folder,
        store,
        provider.url,
        JSON.stringify(SERVICES),
      ]),
    startGateway: (flags) =>
      start([cli, 'gateway', '--upstream', provider.url, '--store', store, '--port', '0', ...flags.split(' ')]),
  }
}

const send = ({ url }, { path, key, order }) => post(url + path, key, JSON.stringify(order))

const GATEWAYS = {
  rotating: '--tenant api-key:Authorization',
  spaced: '--tenant fixed:till --name till --namespace till',
}
const CREDENTIALS = {
  old: 'Bearer sk_the_old_credential_0123456789',
  rotated: 'Bearer sk_the_new_credential_0123456789',
}
const sendThrough = ({ url }, key, credential = 'old') =>
  post(`${url}/gateway`, key, undefined, { authorization: CREDENTIALS[credential] })

/** What a person sees of each key. */
function shown(keys) {
  const entries = keys.map(({ tenant, key, state, operationId, labels, cause, request, claimedAt, ...rest }) => {
    const steps = rest.steps.map(({ name, id, state }) => ({ name, id, state }))
    const { stepInDoubt, stored } = rest
    return [key, { tenant, state, operationId, labels, cause, request, claimedAt, steps, stepInDoubt, stored }]
  })
  return Object.fromEntries(entries)
}

for (const kind of ALL_STORE_KINDS.filter((each) => each !== 'sharded')) {
  // The tests of one store go on from one another, as an upgrade does.
  describe.skipIf(!isInstalled(kind))(
    `${kind}: what 0.2.0 stored`,
    { ...quickOn(['sqlite'], kind), timeout: 300_000 },
    () => {
      const firstAnswers = new Map()
      let provider, current, store, keys, service, shownBefore

      beforeAll(async () => {
        const [{ url }, released] = await Promise.all([startServers(kind), releasedVersion('0.2.0')])
        provider = await startProvider()
        const old = versionAt(released, url, provider)
        await old.command('store', 'init')

        for (const [name, flags] of Object.entries(GATEWAYS)) {
          const gateway = await old.startGateway(flags)
          for (const key of [201, 500, 429].map((status) => `${name}-${status}`))
            firstAnswers.set(key, await sendThrough(gateway, key))
          await gateway.kill()
        }

        const oldService = await old.startService()
        for (const each of CASES.filter((each) => !hangs(each)))
          firstAnswers.set(each.key, await send(oldService, each))
        for (const each of CASES.filter(hangs)) {
          send(oldService, each).catch(() => {})
          await until(`${each.key} hangs`, () => provider.stopped.has(each.key))
        }
        await oldService.kill()
        await until('the leases have lapsed', async () => (await old.list('--state', 'running')).length === 0)
        shownBefore = shown(await old.list())

        provider.isMended = true
        current = versionAt(ROOT, url, provider)
        store = await openStore(url, { logger: silent })
        keys = createKeys({ store, secrets, logger: silent })
      }, 300_000)

      afterAll(async () => {
        await store?.close()
        provider?.close()
        cleanUp()
      })

      test('each key is found by its operation id, and an open one by the ids of its steps', async () => {
        const { records } = createParts({ store, logger: silent })
        const find = async (id) => (await matchesFor(records, id)).map(({ record, ids }) => [record.key, ids[0].step])
        for (const each of CASES) {
          const { operationId, steps } = await keys.get(each)
          expect(await find(operationId.replaceAll('-', ''))).toEqual([[each.key, undefined]])
          if (each.hasSteps && each.state === 'unknown') expect(steps.length).toBeGreaterThan(0)
          for (const { id, name } of steps) expect(await find(id)).toEqual([[each.key, name]])
        }
      })

      /** What the handler returns, given what the provider has paid. */
      function resultOf({ key, order, size }) {
        const paid = provider.callsOf(key).filter(({ isPaid }) => isPaid)
        const values = paid.map(({ name, id }) => [name === 'fallback' ? 'charge' : name, noise(id, size)])
        return { order, ...Object.fromEntries(values) }
      }

      /** Each effect was paid once, under the id that it always had, and the caller gets every value. */
      async function expectFinished(each) {
        const { status, text } = await send(service, { ...each, path: each.path.replace('started', 'defined') })
        const calls = provider.callsOf(each.key)
        const charge = each.faults.charge === 'declined' ? 'fallback' : 'charge'
        expect(
          {
            status,
            result: brief(JSON.parse(text)),
            paid: calls.filter(({ isPaid }) => isPaid).map(({ name }) => name),
            ids: new Set(calls.map(({ id }) => id)).size,
            operationId: (await keys.get(each)).operationId,
          },
          each.key,
        ).toEqual({
          status: 201,
          result: brief(resultOf(each)),
          paid: each.hasSteps ? ['hold', charge, 'send'] : ['pay'],
          ids: new Set(calls.map(({ name }) => name)).size,
          operationId: shownBefore[each.key].operationId,
        })
      }

      const finishesByItself = (each) =>
        until(
          `${each.key} has finished with no retry`,
          async () => (await keys.get(each)).state === 'completed',
          60_000,
        )

      test('is listed as 0.2.0 listed it, and found by its state, label and ids', async () => {
        const listed = shown(await current.list())
        expect(listed).toEqual(shownBefore)
        expect(CASES.map(({ key }) => [key, listed[key].tenant, listed[key].state])).toEqual(
          CASES.map(({ key, tenant, state }) => [key, tenant, state]),
        )
        for (const state of ['unknown', 'paused']) {
          const expected = Object.entries(shownBefore).filter(([, key]) => key.state === state)
          expect(shown(await current.list('--state', state))).toEqual(Object.fromEntries(expected))
        }
        const found = async (filter) => (await keys.list(filter)).keys.map(({ key }) => key)
        for (const { key } of CASES.filter(({ key, state }) => key.startsWith('spaced') && state !== 'released')) {
          expect(await found({ labels: { reference: key } })).toEqual([key])
          expect(await found({ operationId: shownBefore[key].operationId })).toEqual([key])
        }
      })

      test("shows each step's value, and the id that its provider got", async () => {
        for (const each of CASES.filter(({ hasSteps, state }) => hasSteps && state !== 'completed')) {
          const { steps } = await keys.get(each)
          expect(steps.map(({ name, id }) => ({ name, id }))).toEqual(
            provider.callsOf(each.key).map(({ name, id }) => ({ name, id })),
          )
          for (const { name, id } of steps.filter(({ state }) => state === 'done'))
            expect(brief(await keys.stepValue(each, name)), each.key).toBe(brief(noise(id, each.size)))
        }
      })

      test('replays, and refuses another request under the same key', async () => {
        service = await current.startService()
        for (const each of CASES.filter(({ state }) => state === 'completed')) {
          const { text, replayed, headers } = await send(service, each)
          expect([text === firstAnswers.get(each.key).text, replayed, headers['x-receipt']], each.key).toEqual([
            true,
            each.isHttp,
            'kept',
          ])
          await expectFinished(each)
        }
        for (const each of CASES.filter(({ state }) => state !== 'released')) {
          const other = { ...each, path: each.path.replace('started', 'defined'), order: { reference: 'another' } }
          expect((await send(service, other)).code, each.key).toBe('IDEMPOTENCY_KEY_REUSED')
        }
      })

      test('resumes its defined operations with no retry', async () => {
        for (const each of CASES.filter(({ isDefined, verdict }) => isDefined && !verdict)) {
          await finishesByItself(each)
          await expectFinished(each)
        }
      })

      test('runs or resumes at a retry where nothing is in doubt, or the step can settle itself', async () => {
        for (const each of CASES.filter(({ isDefined, verdict }) => !isDefined && !verdict)) await expectFinished(each)
      })

      test('holds what is in doubt, and goes on after a verdict', async () => {
        const held = CASES.filter(({ verdict }) => verdict)
        const callsBefore = provider.calls.length
        for (const each of held) expect((await send(service, each)).code, each.key).toBe('IDEMPOTENCY_CONFLICT')
        expect(provider.calls.length).toBe(callsBefore)

        for (const each of held) {
          const value = each.hasSteps ? resultOf(each).charge : resultOf(each)
          const result = each.isHttp && !each.hasSteps ? { response: { status: 201, body: value } } : { value }
          const verdict = each.verdict === 'executed' ? { outcome: 'executed', ...result } : { outcome: 'not-executed' }
          const options = { by: 'Ana', reason: 'The provider said so.', force: each.verdict === 'not-executed' }
          expect(await keys.resolve(each, verdict, options), each.key).toMatchObject({ done: true })
        }
        for (const each of held) {
          if (each.isDefined) await finishesByItself(each)
          await expectFinished(each)
        }
      })

      test.for(Object.keys(GATEWAYS))('serves the keys of the %s gateway', async (name) => {
        const gateway = await current.startGateway(GATEWAYS[name])
        const [paid, unknown, released] = [201, 500, 429].map((status) => `${name}-${status}`)
        if (name === 'rotating') {
          for (const key of [paid, unknown]) expect((await sendThrough(gateway, key, 'rotated')).status).toBe(409)
        }
        expect(await sendThrough(gateway, paid)).toMatchObject({ replayed: true, text: firstAnswers.get(paid).text })
        expect((await sendThrough(gateway, unknown)).code).toBe('IDEMPOTENCY_CONFLICT')
        expect(await sendThrough(gateway, released)).toMatchObject({ status: 201, replayed: false })

        const file = join(scratchFolder(), 'body.json')
        writeFileSync(file, '{"id":"settled"}')
        const verdict = ['--executed', '--status', '201', '--body-file', file, '--reason', 'The provider said so.']
        await current.command('keys', 'resolve', unknown, '--tenant', shownBefore[unknown].tenant, ...verdict)
        expect(await sendThrough(gateway, unknown)).toMatchObject({ status: 201, json: { id: 'settled' } })

        const idsOf = (key) => provider.callsOf(key).map(({ id }) => id)
        const idOf = (key) => shownBefore[key].operationId
        expect([paid, unknown, released].map(idsOf)).toEqual([
          [idOf(paid)],
          [idOf(unknown)],
          [idOf(released), idOf(released)],
        ])
        await gateway.kill()
      })

      test('leaves nothing open', async () => {
        expect(await current.list('--state', 'open')).toEqual([])
      })
    },
  )
}
