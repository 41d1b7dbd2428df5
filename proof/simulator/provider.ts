import type { Effect } from './auditor.js'
import { type Machine, TIMING, WINDOW, type World } from './world.js'

/** `refused` is proof that the order had no effect. `error` proves nothing. */
export type Reply = Effect | 'refused' | 'error'

export interface Order extends Omit<Effect, 'id' | 'at' | 'declined'> {
  /** The id of the operation or the step. */
  readonly reference: string
  /** Whether the code counts on the provider to deduplicate it, within the window. */
  readonly isRepeatable: boolean
}

/** What the clocks' steps and drift may add to the window, as the product measures it. */
const CLOCK_ERROR = 700

/** The provider, and its book of effects. */
export class Provider {
  readonly effects: Effect[] = []
  /** The ids under which it remembers a failure, and fails again. */
  readonly failedIds = new Set<string>()
  onEffect: ((effect: Effect) => void) | undefined
  private readonly byReference = new Map<string, { readonly effect: Effect; readonly forgottenAt: number }>()
  private drafts = 0

  constructor(private readonly world: World) {}

  find(reference: string): Effect | undefined {
    return this.byReference.get(reference)?.effect
  }

  /** An effect that has not happened yet. */
  draft({ tenant, key, amount, step, after, requestId }: Order): Effect {
    const declined = (step === 'pay' || step === 'charge') && this.world.random.chance(0.15)
    return { id: ++this.drafts, at: 0, tenant, key, amount, step, after, declined, requestId }
  }

  record(reference: string, draft: Effect, forgottenAt = 0): Effect {
    const { world } = this
    const effect = { ...draft, at: world.clock.now }
    this.effects.push(effect)
    this.byReference.set(reference, { effect, forgottenAt: world.mode === 'operation-id' ? Infinity : forgottenAt })
    world.count('effects')
    const { id, step, tenant, key, declined } = effect
    world.note('provider', () => `${declined ? 'DECLINES' : 'DOES'} ${step} of ${tenant}/${key} as effect ${id}`)
    this.onEffect?.(effect)
    return effect
  }

  /**
   * It may fail before or after its effect, and an order may arrive long after its sender has given up.
   * `claimedAt` is when the sender's claim was written, from which its timeout and its grace period count.
   */
  send(machine: Machine, order: Order, claimedAt: number, sentAt = this.world.clock.now): Promise<Reply> {
    const { world } = this
    const { clock, random } = world
    const fault = world.strikes('provider')
      ? random.pick(['refused', 'fails before', 'fails after', 'silent', 'slow', 'straggles'] as const)
      : undefined
    // The assumption of this mode, less what the claim's round trip and the clocks may have taken from it.
    const lastChance =
      world.mode === 'grace' ? claimedAt + TIMING.timeout + TIMING.grace - 2 * TIMING.storeTimeout : Infinity
    const travel =
      fault === 'straggles' ? random.between(500, world.mode === 'grace' ? 8000 : 16_000) : random.between(1, 50)
    return new Promise((resolve) => {
      const reply = (what: Reply, ms = random.between(1, 50)): void => void machine.wake(ms, () => resolve(what))
      if (fault === 'silent' || fault === 'straggles') reply('error', random.pick([600, 3000, 9000]))
      clock.after(travel, () => {
        if (fault === 'refused') return reply(fault)
        if (fault === 'fails before' || clock.now > lastChance) return reply('error')
        const effect = this.accept(order, sentAt)
        if (fault !== 'silent')
          reply(fault === 'fails after' ? 'error' : effect, fault === 'slow' ? random.between(1000, 13_000) : undefined)
      })
    })
  }

  /** The window counts between the moments at which the product let two orders go, since it controls no more. */
  private accept(order: Order, sentAt: number): Effect {
    const known = this.byReference.get(order.reference)
    if (known && sentAt < known.forgottenAt) return known.effect
    return this.record(order.reference, this.draft(order), order.isRepeatable ? sentAt + WINDOW + CLOCK_ERROR : 0)
  }
}
