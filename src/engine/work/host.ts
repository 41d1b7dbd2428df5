/** What a defined operation shows to the run of a route or a batch that is given it. */
import type { State } from '../../model/record.js'
import type { Events } from '../events.js'
import type { Attempt } from '../running/attempt.js'

export const HOST: unique symbol = Symbol('unavez.host')

export interface HandedOver {
  readonly state: State
  readonly started: boolean
}

export interface Host<Client> {
  /** Throws what `misuse` makes, before any effect, unless the operation can take this input from a route with these events. */
  prepareHandOver(
    events: Events,
    input: unknown,
    misuse: (message: string) => Error,
  ): (route: Attempt<Client>) => Promise<HandedOver>
}

export interface Hosted<Client> {
  readonly [HOST]: Host<Client>
}
