/** A handler without steps, and the hooks that look its payment up. */
import type { GuardOptions, KeyInfo, Operation, Verdict } from '../../src/index.js'
import type { Asked, Effect } from './auditor.js'
import type { Result } from './checkout.js'
import type { Defer } from './database.js'
import type { Provider } from './provider.js'
import type { Setup } from './setup.js'
import type { Machine } from './world.js'

export async function pay(
  { world, provider, database }: Setup,
  machine: Machine,
  operation: Operation<Defer>,
  asked: Asked,
): Promise<Result> {
  const { random } = world
  const { id, tenant, key, amount } = asked
  const isRepeatable = world.work === 'repeatable payment'
  const order = { tenant, key, amount, step: 'pay', after: [], requestId: id, reference: operation.id, isRepeatable }
  const startedAt = world.clock.now
  const claimedAt = asked.observed?.since ?? database.claimTime(machine, operation)
  await machine.sleep(world.strikes('provider') ? random.between(0, 5000) : 1)
  if (world.strikes('provider') && random.chance(0.1)) {
    operation.setOutcome('not-executed')
    return { status: 500, body: 'nothing was sent' }
  }
  const effect = world.mode === 'transaction' ? provider.draft(order) : undefined
  if (effect) operation.transaction(() => provider.record(operation.id, effect))
  const reply = effect ?? (await provider.send(machine, order, claimedAt, startedAt))
  if (world.strikes('provider') && random.chance(0.15))
    throw Object.assign(new Error('after the effect'), { status: 429 })
  if (reply === 'refused') return { status: 429, body: 'rate limited' }
  return reply === 'error' ? { status: 502, body: 'the provider failed' } : responseFor(reply, `request ${id}`)
}

/** What the provider's book says now. Whether "not executed" may count yet is the engine's business. */
export function verdictOn(provider: Provider, key: KeyInfo, by: string): Verdict {
  const isOfKey = ({ tenant, key: name }: Effect): boolean => tenant === key.tenant && name === key.key
  const effect = key.attempt?.wasObserved ? provider.effects.find(isOfKey) : provider.find(key.operationId)
  return effect ? { outcome: 'executed', response: responseFor(effect, by) } : { outcome: 'not-executed' }
}

export function hooksOf(setup: Setup, machine: Machine): Pick<GuardOptions, 'lookup' | 'reconcile'> {
  const { world, provider, hasLookup, hasReconciler } = setup
  const reconcile = async (key: KeyInfo): Promise<Verdict | undefined> => {
    const verdict = verdictOn(provider, key, machine.name)
    await machine.sleep(world.strikes('provider') ? world.random.between(0, 2000) : 5)
    return world.strikes('provider') && world.random.chance(0.3) ? undefined : verdict
  }
  const lookup = async ({ operationId }: KeyInfo): Promise<Result | undefined> => {
    await machine.sleep(5)
    const effect = provider.find(operationId)
    return effect && responseFor(effect, 'lookup')
  }
  return { lookup: hasLookup ? lookup : undefined, reconcile: hasReconciler ? reconcile : undefined }
}

/** `by` differs between those who can store a response, so that an overwritten one shows. */
function responseFor({ id, declined }: Effect, by: string): Result {
  return { status: declined ? 402 : 201, body: { effects: [id], by } }
}
