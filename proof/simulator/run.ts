import type { StoredResponse } from '../../src/http/response.js'
import { createKeys } from '../../src/index.js'
import { type Asked, audit, isFinal } from './auditor.js'
import { Database } from './database.js'
import { Provider } from './provider.js'
import { Server, type Setup, SILENT, setUp, verdictOn } from './server.js'
import { FAULTS_END, Machine, TIMING, World } from './world.js'

export interface Result {
  readonly faults: readonly string[]
  readonly counts: Readonly<Record<string, number>>
}

/** Past the longest delay. */
const STRAGGLERS_END = FAULTS_END + 17_000
const GIVE_UP = FAULTS_END + 120_000

/** One run. Pass `trace` to have it filled; it changes nothing else. */
export async function simulate(seed: number, trace?: string[]): Promise<Result> {
  const world = new World(seed, trace)
  const { clock, random } = world
  const setup = setUp(world, new Database(world), new Provider(world))
  const servers = Array.from({ length: random.between(2, 3) }, (_, index) => new Server(setup, `server${index + 1}`))
  const requests: Asked[] = []
  const unanswered = new Map<number, Machine>()
  const calling = new Set<string>()

  function send(asked: Asked): Promise<void> {
    const server = random.pick(servers)
    const { machine } = server
    const delay = (): number => (world.strikes('network') ? random.pick([1500, 6000, 1e9]) : random.between(1, 20))
    return new Promise((done) => {
      const giveUp = clock.after(random.pick([1000, 6000]), done)
      const receive = ({ status, headers, body }: StoredResponse): void => {
        unanswered.delete(asked.id)
        const answer = {
          at: clock.now,
          status,
          body: Buffer.from(body).toString(),
          replayed: 'idempotent-replayed' in headers,
          provisional: 'idempotency-status' in headers,
        }
        world.note(
          machine.name,
          () =>
            `answers request ${asked.id}: ${status} ${/IDEMPOTENCY_\w+/i.exec(answer.body)?.[0] ?? answer.body}${answer.replayed ? ' (replay)' : ''}`,
        )
        // Stripe's profile spells the codes in lower case.
        asked.answer = { ...answer, body: answer.body.replace(/idempotency_\w+/g, (code) => code.toUpperCase()) }
        clock.after(delay(), () => {
          giveUp()
          done()
        })
      }
      machine.wake(delay(), () => {
        unanswered.set(asked.id, machine)
        void server.handle(asked).then(receive)
      })
    })
  }

  /** Retries until it has its answer, and sometimes after that. */
  async function caller(tenant: string, key: string, amount: number, name: string): Promise<void> {
    calling.add(name)
    await clock.sleep(random.between(0, random.pick([10, 3000, 12_000])))
    for (let wanted = random.between(1, 3); wanted > 0; ) {
      const asked: Asked = { id: requests.length + 1, tenant, key, amount, sentAt: clock.now }
      requests.push(asked)
      world.count('requests')
      world.note(name, () => `sends request ${asked.id}: ${tenant}/${key}, amount ${amount}`)
      await send(asked)
      const refused = asked.answer?.body.includes('KEY_REUSED')
      // A refusal says nothing of an earlier request that is still on its way, so the caller asks again after those.
      if (refused && clock.now < STRAGGLERS_END) await clock.sleep(random.pick([2000, STRAGGLERS_END - clock.now]))
      else if (isFinal(asked) || refused) wanted--
      await clock.sleep(random.between(0, isFinal(asked) ? 30 : 2500))
    }
    calling.delete(name)
  }

  let callers = 0
  for (const tenant of ['ana', 'ben']) {
    for (const key of ['k1', 'k2'].slice(0, random.between(1, 2))) {
      for (let copies = random.between(1, 3); copies > 0; copies--) void caller(tenant, key, 100, `caller${++callers}`)
      if (random.chance(0.2)) void caller(tenant, key, 999, `caller${++callers}`)
    }
  }
  void operator(setup)

  const keys = createKeys({
    store: setup.database.direct,
    logger: SILENT,
    runtime: new Machine(world, 'auditor', false).runtime,
  })
  async function leftOver(): Promise<string[]> {
    const busy = servers.filter(({ guard }) => Object.values(guard.engine.load).some(Boolean))
    const open = (await keys.list()).keys.filter(({ state }) => state === 'running' || state === 'unknown')
    return [
      ...calling,
      ...[...unanswered].filter(([, machine]) => !machine.dead).map(([id]) => `request ${id}`),
      ...busy.map(({ machine, guard }) => `${machine.name} with ${JSON.stringify(guard.engine.load)}`),
      ...open.map(({ tenant, key, state }) => `${tenant}/${key}, ${state}`),
    ]
  }
  await clock.runUntil(STRAGGLERS_END)
  while (clock.now < GIVE_UP && (await leftOver()).length > 0) await clock.runUntil(clock.now + 5000)

  // Where orders can be any time late, an owner may find its key claimed anew, with nowhere to save its outcome.
  const saveTimeoutMs = world.mode === 'operation-id' ? undefined : 0.9 * TIMING.storeTimeout
  return {
    faults: audit({ requests, effects: setup.provider.effects, saveTimeoutMs, leftOver: await leftOver() }),
    counts: world.counts,
  }
}

/** Looks in the provider's book and settles, often too early, and by force where the provider deduplicates. */
async function operator({ world, database, provider }: Setup): Promise<void> {
  const machine = new Machine(world, 'operator', false)
  const keys = createKeys({
    storeTimeout: TIMING.storeTimeout,
    store: database.connect(machine),
    runtime: machine.runtime,
    logger: SILENT,
  })
  for (;;) {
    await machine.sleep(world.random.between(500, 6000))
    for (const key of (await keys.list({ state: 'unknown' }).catch(() => undefined))?.keys ?? []) {
      const verdict = verdictOn(provider, key, 'operator')
      // What was looked up before the grace period ended must not be entered after it.
      const untilGraceEnds = (key.attempt?.graceEndsAt ?? 0) - database.now()
      if (verdict.outcome === 'not-executed' && untilGraceEnds > 0 && untilGraceEnds < 2 * TIMING.storeTimeout) continue
      const force = world.mode === 'operation-id' && world.random.chance(0.5)
      const change = await keys
        .resolve(key, verdict, { by: 'operator', reason: 'the book', force, attemptId: key.attempt?.id })
        .catch(() => undefined)
      if (change?.done) world.count('verdicts')
      world.note(
        'operator',
        () =>
          `${key.tenant}/${key.key} ${verdict.outcome}${force ? ', forced' : ''}: ${change?.done ? 'done' : (change?.refusal ?? 'store failed')}`,
      )
    }
  }
}
