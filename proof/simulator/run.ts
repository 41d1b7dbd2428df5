import { createKeys, type Keys } from '../../src/index.js'
import { type Asked, audit, auditRollout, type Job } from './auditor.js'
import { Callers, STRAGGLERS_END } from './callers.js'
import { isSameKey, PAST_RETENTION, untilQuiet } from './expiry.js'
import { simulateOperations } from './operations/run.js'
import { operate } from './operator.js'
import { hasOrders, simulateOrders } from './orders.js'
import { closeServers, deploy, startServers } from './server.js'
import { serviceOf } from './services.js'
import { SILENT, setUp } from './setup.js'
import { Machine, TIMING, World } from './world.js'

export interface Result {
  readonly faults: readonly string[]
  readonly counts: Readonly<Record<string, number>>
}

const SETTLING = 180_000
/** A guard's reconciler that has failed often is put off for up to an hour. */
const LONGEST_BACK_OFF = 3_600_000

/** One run. Pass `trace` to have it filled; it changes nothing else. */
export async function simulate(seed: number, trace?: string[]): Promise<Result> {
  const world = new World(seed, trace)
  if (hasOrders(world, seed)) return { faults: await simulateOrders(world), counts: world.counts }
  const { clock } = world
  const setup = setUp(world)
  if (world.work === 'operations') return { faults: await simulateOperations(setup), counts: world.counts }
  const servers = startServers(setup, (machine, release) => serviceOf(setup, machine, release))
  const callers = new Callers(world, servers)
  let hasEnded = false
  let operatorReturnsAt = Infinity
  const isAway = (): boolean => clock.now >= (world.operatorLeavesAt ?? Infinity) && clock.now < operatorReturnsAt
  if (world.hasOperator) void operate(setup, isAway)
  if (world.change !== 'nothing') void deploy(world, servers, () => hasEnded)

  const runtime = new Machine(world, 'auditor', false).runtime
  const keys = createKeys({ store: setup.database.direct, logger: SILENT, runtime })
  async function unsettled(): Promise<string[]> {
    const open = (await keys.list()).keys.filter(({ state }) => state !== 'completed' && state !== 'released')
    return [...callers.waiting, ...open.map(({ tenant, key, state }) => `${tenant}/${key}, ${state}`)]
  }
  /** Takes out what is known of these jobs, and judges it. */
  async function judge(isWanted: (job: Job) => boolean, leftOver: readonly string[]): Promise<string[]> {
    const readings = world.work === 'defined' ? await readResults(world, keys) : []
    const verdictsAreTrue = world.mode !== 'operation-id'
    return (world.change === 'rollout' ? auditRollout : audit)({
      requests: [...takeOut(callers.requests, isWanted), ...readings.filter(isWanted)],
      effects: takeOut(setup.provider.effects, isWanted),
      values: takeOut(setup.values, isWanted),
      alarms: setup.alarms.splice(0),
      leftOver,
      // Where orders can be any time late, the owner of a payment may find its key claimed anew, with nowhere to save.
      saveTimeoutMs: verdictsAreTrue || world.hasSteps ? 0.9 * TIMING.storeTimeout : undefined,
      verdictsAreTrue,
      hasTwoNames: world.hasTwoNames,
    })
  }

  await clock.runUntil(STRAGGLERS_END)
  const faults: string[] = []
  const ended = world.operatorLeavesAt === undefined ? undefined : await untilQuiet(world, keys, callers)
  if (ended) {
    // The keys that have ended expire, and their next requests are new ones. The open keys must stay as they are.
    faults.push(...(await judge((job) => ended.some((other) => isSameKey(job, other)), [])))
    world.skipped = PAST_RETENTION
    world.count('expiries')
    world.note('world', () => 'MONTHS PASS')
    for (const job of ended) void callers.call(job)
  }
  operatorReturnsAt = clock.now + 4 * TIMING.sweepInterval
  const giveUp = clock.now + SETTLING + (world.hasOperator || world.hasSteps ? 0 : LONGEST_BACK_OFF)
  while (clock.now < giveUp && (await unsettled()).length > 0) await clock.runUntil(clock.now + 5000)
  const leftOver = await unsettled()

  hasEnded = true
  leftOver.push(...(await closeServers(world, servers)))

  faults.push(...(await judge(() => true, leftOver)))
  return { faults, counts: world.counts }
}

function takeOut<Item extends Job>(items: Item[], isWanted: (job: Job) => boolean): Item[] {
  const all = items.splice(0)
  items.push(...all.filter((item) => !isWanted(item)))
  return all.filter(isWanted)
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
