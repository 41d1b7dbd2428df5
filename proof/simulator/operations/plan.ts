/** The code of an order and of a batch, as data, and the keys that one seed runs them for. */
import type { PlannedStep } from '../plan.js'
import type { World } from '../world.js'

/** The options of a step, or of its undo. */
export type Manner = Pick<PlannedStep, 'kind' | 'classifiesErrors'>

export interface Step extends Manner {
  readonly is: 'step'
  readonly name: string
  readonly undo: Manner | 'unneeded' | undefined
  readonly onError: 'throws' | 'skips' | 'cancels'
}

export interface Wait {
  readonly is: 'signal' | 'sleep' | 'date' | 'batch'
  readonly name: string
  /** For a date, from the start of the run. */
  readonly ms: number
  /** What the handler does when no payment has come. */
  readonly otherwise: 'cancels' | 'goes on'
}

export type Code = readonly (Step | Wait)[]

export interface Target {
  readonly tenant: string
  readonly key: string
}

/** The input of both operations. */
export interface Cart {
  readonly amount: number
  readonly nonce: number
  /** Only for a batch. */
  readonly items?: { readonly key: string; readonly amount: number }[] | undefined
}

export interface Plan {
  readonly isHttp: boolean
  readonly hasBackground: boolean
  /** Version 1, and the version 2 that the new release may have. */
  readonly checkouts: readonly [Code, Code]
  readonly newReleaseKeepsOld: boolean
  /** After a declined charge that is its first effect, a checkout starts over. Its signals then need their ids. */
  readonly startsOver: boolean
  readonly payroll: Code
  /** A key with `items` is a batch. Its items are of its own tenant, and nothing else starts them. */
  readonly orders: readonly (Target & Pick<Cart, 'items'>)[]
}

/** Longer than a run, so that it is over only once months have passed. */
const DAYS = 3 * 86_400_000

export function planOf(world: World): Plan {
  const { random } = world
  const hasBatch = random.chance(world.operatorLeavesAt === undefined ? 0.3 : 0.6)
  const itemsOf = (keys: readonly string[]): Cart['items'] =>
    keys.map((key) => ({ key, amount: random.chance(0.07) ? 999 : 100 }))
  const batches = [
    {
      tenant: 'ana',
      key: 'b1',
      items: itemsOf(
        random.pick([
          ['i1', 'i2'],
          ['i1', 'i2', 'i1'],
          ['i1', 'i2', 'i4'],
        ]),
      ),
    },
    { tenant: 'ana', key: 'b2', items: itemsOf(['i2', 'i3']) },
  ]
  const singles = [
    { tenant: 'ana', key: 'k1' },
    { tenant: 'ben', key: 'k1' },
    { tenant: 'ana', key: 'k2' },
  ]
  const each: Wait = { is: 'batch', name: 'payouts', ms: 0, otherwise: 'goes on' }
  const plan: Plan = {
    isHttp: random.chance(0.5),
    hasBackground: random.chance(0.75),
    checkouts: [checkoutOf(world), checkoutOf(world)],
    newReleaseKeepsOld: random.chance(0.7),
    startsOver: random.chance(0.3),
    payroll: [stepOf(world, 'fund', 0.9), each, stepOf(world, 'report', 0.5)].slice(
      random.between(0, 1),
      random.between(2, 3),
    ),
    orders: (hasBatch ? batches : singles).slice(0, random.between(hasBatch ? 1 : 2, 3)),
  }
  world.note('world', () => JSON.stringify(plan))
  return plan
}

function checkoutOf(world: World): Code {
  const { random } = world
  const waitOf = (is: Wait['is'], name: string): Wait => ({
    is,
    name,
    ms: world.operatorLeavesAt !== undefined && random.chance(0.1) ? DAYS : random.pick([300, 2000, 5000, 12_000]),
    otherwise: random.pick(['cancels', 'cancels', 'goes on']),
  })
  const parts: [number, Step | Wait][] = [
    [0.1, waitOf('signal', 'approval')],
    [0.6, stepOf(world, 'reserve', 0.93)],
    [1, stepOf(world, 'charge', 0.9)],
    [0.75, waitOf('signal', 'result')],
    [0.3, waitOf(random.pick(['sleep', 'date']), 'cooling-off')],
    [0.8, stepOf(world, 'transfer', 0.3)],
    [0.2, waitOf('signal', 'receipt')],
  ]
  return parts.filter(([chance]) => random.chance(chance)).map(([, part]) => part)
}

function stepOf(world: World, name: string, chanceOfUndo: number): Step {
  const { random } = world
  const undo = random.chance(0.1) ? 'unneeded' : mannerOf(world)
  const onError = random.pick(['throws', 'throws', 'skips', 'cancels'] as const)
  return { is: 'step', name, ...mannerOf(world), undo: random.chance(chanceOfUndo) ? undo : undefined, onError }
}

/** With no operator, a few steps still have nothing that settles them, and their orders end as held. */
function mannerOf({ random, hasOperator }: World): Manner {
  const selfSettling = ['reconcile', 'reconcile and repeatable', 'transaction'] as const
  const kind = random.pick(
    hasOperator || random.chance(0.3) ? ([...selfSettling, 'plain', 'repeatable'] as const) : selfSettling,
  )
  return { kind, classifiesErrors: random.chance(0.7) }
}

/** The orders, and their items. */
export function targetsOf({ orders }: Plan): Target[] {
  const items = new Set(orders.flatMap(({ items = [] }) => items.map(({ key }) => key)))
  return [...orders, ...[...items].map((key) => ({ tenant: 'ana', key }))]
}

export function isItemOf({ items = [] }: Pick<Cart, 'items'>, item: Target): boolean {
  return items.some(({ key }) => key === item.key)
}

export function isBatch({ key }: Target): boolean {
  return key.startsWith('b')
}
