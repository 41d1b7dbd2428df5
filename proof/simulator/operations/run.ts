import type { Runtime } from '../../../src/engine/runtime.js'
import { createKeys, createOnce, type KeyInfo, type Keys } from '../../../src/index.js'
import { STRAGGLERS_END } from '../callers.js'
import { PAST_RETENTION } from '../expiry.js'
import { operate } from '../operator.js'
import { closeServers, deploy, type Server, startServers } from '../server.js'
import { type Setup, SILENT } from '../setup.js'
import { FAULTS_END, Machine } from '../world.js'
import { audit, type Ending, type OwnItem, type Start } from './auditor.js'
import { Diary, type Stage } from './diary.js'
import { People } from './people.js'
import { isItemOf, planOf, type Target, targetsOf } from './plan.js'
import { Shop } from './shop.js'

const SETTLING = 300_000
/** Longer than any wait, and than a signal waits for its operation. */
const SOME_DAYS = 4 * 86_400_000

/** One run of operations that wait, are undone and come in batches. It gives its faults. */
export async function simulateOperations(setup: Setup): Promise<string[]> {
  const { world, provider, database, secrets } = setup
  const { clock, random } = world
  const stage: Stage = { ...setup, plan: planOf(world), diary: new Diary(world) }
  const { diary } = stage
  const servers = startServers(setup, (machine, release) => new Shop(stage, machine, release))
  const people = new People(stage, servers)
  provider.onEffect = ({ id, declined, requestId = 0, tenant, key }) => {
    const start = diary.observed.starts[requestId] as Start
    diary.observed.effects.push({ ...start, id, declined, at: diary.now })
    people.announce({ tenant, key }, start)
  }
  let isOver = false
  const isAway = (): boolean => clock.now >= (world.operatorLeavesAt ?? Infinity) && world.skipped === 0
  if (world.hasOperator) void operate(setup, isAway)
  if (world.change === 'steps') void deploy(world, servers, () => isOver)
  const runtime = new Machine(world, 'auditor', false).runtime
  const keys = createKeys({ store: database.direct, secrets, logger: SILENT, runtime })

  if (world.operatorLeavesAt !== undefined) {
    await clock.runUntil(world.operatorLeavesAt + random.between(1000, FAULTS_END))
    await passMonths(stage, servers, keys)
  }
  await clock.runUntil(Math.max(clock.now, FAULTS_END))
  const giveUp = clock.now + SETTLING
  let leftOver: string[]
  do {
    await clock.runUntil(clock.now + 4000)
    const stored = (await keys.list()).keys
    for (const key of stored) {
      if (key.cause === 'not-cancellable' && world.hasOperator && !diary.isPastItem(key)) people.cancel(key, false, 0)
    }
    const unsettled = stored.filter((key) => !isSettled(stage, key, stored))
    leftOver = [...people.waiting, ...unsettled.map(({ tenant, key, state }) => `${tenant}/${key}, ${state}`)]
    if (people.waiting.length > 0 || clock.now < STRAGGLERS_END) continue
    if (unsettled.length > 0 && unsettled.every((key) => waitsForDays(key, stored, database.now()))) {
      world.skipped += SOME_DAYS
      world.note('world', () => 'DAYS PASS')
    }
  } while ((leftOver.length > 0 || clock.now < STRAGGLERS_END) && clock.now < giveUp)

  isOver = true
  leftOver.push(...(await closeServers(world, servers)))
  await readEndings(stage, keys, runtime)
  return [
    ...audit(diary.observed, ownItemsOf(stage)),
    ...setup.alarms.map((what) => `false alarm: ${what}`),
    ...leftOver.map((what) => `never settled: ${what}`),
  ]
}

/** Every process dies, whatever it was doing, and more than the retention passes before any comes back. */
async function passMonths(stage: Stage, servers: readonly Server[], keys: Keys): Promise<void> {
  const { world, diary, plan } = stage
  for (const server of servers) server.switchOff()
  world.note('world', () => 'ALL IS SWITCHED OFF')
  await world.clock.runUntil(world.clock.now + STRAGGLERS_END - FAULTS_END)
  const before = (await keys.list()).keys
  world.skipped = PAST_RETENTION
  world.count('expiries')
  world.note('world', () => 'MONTHS PASS')
  const kept = (await keys.list()).keys

  const batches = plan.orders.map((batch) => ({ ...findKey(kept, batch), ...batch, ...diary.entry(batch) }))
  for (const ending of await endingsOf(stage, keys, before)) {
    const listing = batches.filter((batch) => isItemOf(batch, ending))
    const isPastItem = listing.length > 0 && hasEnded(ending) && ending.contradictions.length === 0
    if (findKey(kept, ending) && !isPastItem) continue
    diary.observed.endings.push(ending)
    if (!isPastItem) diary.renew(ending)
    else {
      // An expired key is new, but not to a batch that has started it, or has saved its end.
      const wasWithdrawn =
        ending.state === 'released' && !diary.observed.startsOver.some(({ run }) => run === ending.run)
      const isOwn = listing.length === 1 && ending.definition !== undefined
      const remembering = listing.filter(
        ({ key, steps }) =>
          steps && !wasWithdrawn && (isOwn || ending.batches.includes(key) || steps.some(({ counts }) => counts)),
      )
      diary.renewItem(
        ending,
        remembering.map(({ order }) => order),
      )
      if (remembering.length < listing.length) continue
      world.count('expired items')
      diary.observed.expiredItems.push(diary.entry(ending))
    }
  }
  for (const server of servers) server.switchOn()
}

function hasEnded({ state, signals }: KeyInfo): boolean {
  if (state === 'released') return !signals.some(({ fate }) => fate === 'kept')
  return state === 'completed' || state === 'cancelled'
}

/** An order is also settled if it is held for a person who does not come. */
function isSettled(stage: Stage, key: KeyInfo, stored: readonly KeyInfo[]): boolean {
  if (hasEnded(key)) return true
  if (key.cause === 'not-cancellable') return true
  if (key.state === 'unknown') return !stage.world.hasOperator && hasNoReconciler(stage, key)
  return itemsAwaitedBy(key, stored).some((item) => item.state === 'unknown' && isSettled(stage, item, stored))
}

function hasNoReconciler({ plan }: Stage, { definition, stepInDoubt }: KeyInfo): boolean {
  const code = definition?.name === 'payroll' ? plan.payroll : plan.checkouts[(definition?.version ?? 1) - 1]
  return (code ?? []).some((part) => {
    const manner = part.is === 'step' && { [part.name]: part, [`undo ${part.name}`]: part.undo }[stepInDoubt ?? '']
    return typeof manner === 'object' && (manner.kind === 'plain' || manner.kind === 'repeatable')
  })
}

function waitsForDays(key: KeyInfo, stored: readonly KeyInfo[], now: number): boolean {
  const isFarOff = key.state === 'waiting' && (key.steps.at(-1)?.wakesAt ?? 0) > now + SETTLING
  return (
    isFarOff || key.state === 'released' || itemsAwaitedBy(key, stored).some((item) => waitsForDays(item, stored, now))
  )
}

function itemsAwaitedBy(batch: KeyInfo, stored: readonly KeyInfo[]): KeyInfo[] {
  return batch.state === 'waiting' ? stored.filter(({ batches }) => batches.includes(batch.key)) : []
}

/** Notes how each key has ended, and what is found under each id that the provider has for it. */
async function readEndings(stage: Stage, keys: Keys, runtime: Runtime): Promise<void> {
  const { endings, effects, findings } = stage.diary.observed
  const once = createOnce({ store: stage.database.direct, name: 'payments', background: false, runtime })
  // An item that had ended when months passed may still be there.
  const isNews = ({ operationId, state }: KeyInfo): boolean =>
    !endings.some((past) => past.run === operationId && past.state === state)
  for (const ending of await endingsOf(stage, keys, (await keys.list()).keys.filter(isNews))) {
    endings.push(ending)
    for (const { order, stepId, step } of effects.filter(({ order }) => order === ending.order)) {
      const found = await once.find(stepId)
      findings.push({ order, step, found: found && { order: stage.diary.entry(found).order, step: found.step } })
    }
  }
}

async function endingsOf({ diary }: Stage, keys: Keys, stored: readonly KeyInfo[]): Promise<(KeyInfo & Ending)[]> {
  const contradicted = (await keys.list({ contradicted: true })).keys
  return stored.map((key) => ({
    ...key,
    order: diary.entry(key).order,
    run: key.operationId,
    contradictions: key.history.filter((entry) => entry.type === 'contradiction'),
    isListedAsContradicted: findKey(contradicted, key) !== undefined,
  }))
}

function ownItemsOf({ plan, diary }: Stage): OwnItem[] {
  return targetsOf(plan).flatMap((item) => {
    const [batch, other] = plan.orders.filter((order) => isItemOf(order, item))
    // An item that has outlasted its batch's key owes nothing to what came under that key later.
    if (!batch || other || (diary.isRenewed(batch) && !diary.isRenewed(item))) return []
    return [{ batch: diary.entry(batch).order, item: diary.entry(item).order }]
  })
}

function findKey(stored: readonly KeyInfo[], { tenant, key }: Target): KeyInfo | undefined {
  return stored.find((one) => one.tenant === tenant && one.key === key)
}
