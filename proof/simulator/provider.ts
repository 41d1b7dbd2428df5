import type { ResponseInput } from '../../src/index.js'
import type { Asked, Effect } from './auditor.js'
import { type Machine, TIMING, type World } from './world.js'

export type Reply = Effect | 'rate-limited' | 'error'

/** The provider, and its book of effects. */
export class Provider {
  readonly effects: Effect[] = []
  private readonly byOperation = new Map<string, Effect>()

  constructor(private readonly world: World) {}

  find(operationId: string): Effect | undefined {
    return this.byOperation.get(operationId)
  }

  /** An effect that has not happened yet. */
  draft({ id, tenant, key, amount }: Asked): Effect {
    return { id, tenant, key, amount, declined: this.world.random.chance(0.1), requestId: id }
  }

  record(operationId: string, effect: Effect): Effect {
    this.effects.push(effect)
    this.byOperation.set(operationId, effect)
    this.world.count('effects')
    this.world.note(
      'provider',
      () =>
        `${effect.declined ? 'DECLINES' : 'PAYS'} ${effect.tenant}/${effect.key} as payment ${effect.id}, op ${operationId.slice(0, 4)}`,
    )
    return effect
  }

  /** It may fail before or after paying, and an order may arrive long after its sender has given up. */
  order(machine: Machine, asked: Asked, operationId: string, startedAt: number): Promise<Reply> {
    const { world } = this
    const { clock, random } = world
    const fault = world.strikes('provider')
      ? random.pick(['rate-limited', 'fails before', 'fails after', 'silent', 'slow', 'straggles'] as const)
      : undefined
    // The assumption of this mode, less what the claim's round trip and the clocks may have taken from it.
    const lastChance =
      world.mode === 'grace' ? startedAt + TIMING.timeout + TIMING.grace - 2 * TIMING.storeTimeout : Infinity
    const travel =
      fault === 'straggles' ? random.between(500, world.mode === 'grace' ? 8000 : 16_000) : random.between(1, 50)
    return new Promise((resolve) => {
      const reply = (what: Reply, ms = random.between(1, 50)): void => void machine.wake(ms, () => resolve(what))
      if (fault === 'silent' || fault === 'straggles') reply('error', random.pick([600, 3000, 9000]))
      clock.after(travel, () => {
        if (fault === 'rate-limited') return reply(fault)
        if (fault === 'fails before' || clock.now > lastChance) return reply('error')
        const effect =
          (world.mode === 'operation-id' && this.find(operationId)) || this.record(operationId, this.draft(asked))
        if (fault !== 'silent')
          reply(fault === 'fails after' ? 'error' : effect, fault === 'slow' ? random.between(1000, 13_000) : undefined)
      })
    })
  }
}

/** `by` differs between those who can store a response, so that an overwritten one shows. */
export function responseFor({ id, tenant, declined }: Effect, by: string): ResponseInput {
  return { status: declined ? 402 : 201, body: { payment: id, tenant, by } }
}
