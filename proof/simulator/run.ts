import { createKeys, type Keys } from '../../src/index.js'
import { type Asked, audit } from './auditor.js'
import { Callers, STRAGGLERS_END } from './callers.js'
import { operate } from './operator.js'
import { Server } from './server.js'
import { SILENT, setUp } from './setup.js'
import { FAULTS_END, Machine, TIMING, World } from './world.js'

export interface Result {
  readonly faults: readonly string[]
  readonly counts: Readonly<Record<string, number>>
}

const GIVE_UP = FAULTS_END + 180_000
/** A guard's reconciler that has failed often is put off for up to an hour. */
const LONGEST_BACK_OFF = 3_600_000

/** One run. Pass `trace` to have it filled; it changes nothing else. */
export async function simulate(seed: number, trace?: string[]): Promise<Result> {
  const world = new World(seed, trace)
  const { clock, random } = world
  const setup = setUp(world)
  const servers = Array.from(
    { length: random.between(2, 3) },
    (_, index) => new Server(setup, `server${index + 1}`, random.pick(['old', 'new'])),
  )
  const callers = new Callers(world, servers)
  let hasEnded = false
  if (world.hasOperator) void operate(setup)
  if (world.change !== 'nothing') void deploy(world, servers, () => hasEnded)

  const runtime = new Machine(world, 'auditor', false).runtime
  const keys = createKeys({ store: setup.database.direct, logger: SILENT, runtime })
  async function unsettled(): Promise<string[]> {
    const open = (await keys.list()).keys.filter(({ state }) => state !== 'completed' && state !== 'released')
    return [...callers.waiting, ...open.map(({ tenant, key, state }) => `${tenant}/${key}, ${state}`)]
  }
  await clock.runUntil(STRAGGLERS_END)
  const giveUp = GIVE_UP + (world.hasOperator || world.hasSteps ? 0 : LONGEST_BACK_OFF)
  while (clock.now < giveUp && (await unsettled()).length > 0) await clock.runUntil(clock.now + 5000)
  const leftOver = await unsettled()

  // A process that still has an attempt or owes the store a write cannot close at once.
  hasEnded = true
  for (const server of servers) void server.close()
  await clock.runUntil(clock.now + TIMING.storeTimeout)
  leftOver.push(...servers.flatMap(({ alive }) => alive).map((name) => `${name}, which does not close`))

  const readings = world.work === 'defined' ? await readResults(world, keys) : []
  const verdictsAreTrue = world.mode !== 'operation-id'
  const faults = audit({
    requests: [...callers.requests, ...readings],
    effects: setup.provider.effects,
    values: setup.values,
    alarms: setup.alarms,
    leftOver,
    // Where orders can be any time late, the owner of a payment may find its key claimed anew, with nowhere to save.
    saveTimeoutMs: verdictsAreTrue || world.hasSteps ? 0.9 * TIMING.storeTimeout : undefined,
    verdictsAreTrue,
    hasTwoNames: world.hasTwoNames,
  })
  return { faults, counts: world.counts }
}

/**
 * Deploys and rolls back, one server at a time. Once the faults have stopped, each release gets all the servers in
 * turn, because a key whose steps one release has recorded may be held by the other.
 */
async function deploy({ clock, random }: World, servers: readonly Server[], hasEnded: () => boolean): Promise<void> {
  while (clock.now < FAULTS_END) {
    await clock.sleep(random.between(1000, 8000))
    random.pick(servers).deploy(random.pick(['old', 'new']))
  }
  for (let turn = 0; !hasEnded(); turn++) {
    for (const server of servers) server.deploy(turn % 2 === 0 ? 'old' : 'new')
    await clock.sleep(15_000)
  }
}

/** Nobody waits for an operation that was only started, so its result is read from the store at the end. */
async function readResults({ clock }: World, keys: Keys): Promise<Asked[]> {
  const readings: Asked[] = []
  for (const { tenant, key } of (await keys.list({ state: 'completed' })).keys) {
    const { status, body } = JSON.parse(`${Buffer.from((await keys.response({ tenant, key }))?.body ?? [])}`)
    const answer = { at: clock.now, status, body: JSON.stringify(body), replayed: true, provisional: false }
    readings.push({ id: -1, tenant: tenant.replace(/\|.*/, ''), key, amount: body.amount, sentAt: clock.now, answer })
  }
  return readings
}
