import { createKeys, type KeyInfo, type Keys, type KeyVerdict } from '../../src/index.js'
import { stepVerdict } from './checkout.js'
import { verdictOn } from './payment.js'
import { type Setup, SILENT } from './setup.js'
import { Machine, TIMING } from './world.js'

/** Looks in the provider's book and settles: often too early, often late, and by force where the provider deduplicates. */
export async function operate(setup: Setup, isAway: () => boolean): Promise<void> {
  const { world, database, secrets } = setup
  const machine = new Machine(world, 'operator', false)
  const keys = createKeys({
    storeTimeout: TIMING.storeTimeout,
    store: database.connect(machine),
    secrets,
    runtime: machine.runtime,
    logger: SILENT,
  })
  for (;;) {
    await machine.sleep(world.random.between(500, 6000))
    if (isAway()) continue
    const page = await keys.list({ state: 'unknown' }).catch(() => undefined)
    // An order that could not be cancelled needs no verdict, but somebody who puts it right.
    for (const key of page?.keys ?? []) if (key.cause !== 'not-cancellable') void settle(setup, machine, keys, key)
  }
}

async function settle(setup: Setup, machine: Machine, keys: Keys, key: KeyInfo): Promise<void> {
  const { world, database } = setup
  const verdict = lookInto(setup, key)
  // What was looked up before the grace period ended must not be entered after it. The store's clock may step.
  const untilGraceEnds = (key.attempt?.graceEndsAt ?? 0) - database.now()
  const isFinal = verdict.outcome === 'executed' || untilGraceEnds <= 0
  if (!isFinal && untilGraceEnds < 2 * TIMING.storeTimeout) return
  if (isFinal && world.strikes('network')) await machine.sleep(world.random.between(0, 10_000))

  const force = world.mode === 'operation-id' && world.random.chance(0.5)
  const options = { by: 'operator', reason: 'the book', force, attemptId: key.attempt?.id, step: key.stepInDoubt }
  const change = await keys.resolve(key, verdict, options).catch(() => undefined)
  if (change?.done) world.count('verdicts')
  const what = `${key.tenant}/${key.key} ${key.stepInDoubt ?? ''} ${verdict.outcome}${force ? ', forced' : ''}`
  world.note('operator', () => `${what}: ${change?.done ? 'done' : (change?.refusal ?? 'store failed')}`)
}

function lookInto({ world, provider }: Setup, key: KeyInfo): KeyVerdict {
  if (!world.hasSteps) return verdictOn(provider, key, 'operator')
  const step = key.steps.find(({ name }) => name === key.stepInDoubt)
  // With no step in doubt, "not executed" lets the operation go on.
  return step ? stepVerdict(provider, step.id, `the operator at ${world.clock.now}`) : { outcome: 'not-executed' }
}
