/** The code of a checkout, as data. Each seed writes its own, and changes it in one way for the new release. */
import type { World } from './world.js'

export interface PlannedStep {
  /** What the code calls it. */
  readonly name: string
  /** What it does in the provider's book. */
  readonly does: string
  readonly kind: 'plain' | 'reconcile' | 'repeatable' | 'reconcile and repeatable' | 'transaction'
  readonly classifiesErrors: boolean
  readonly input: string | undefined
  /** What the handler does when the step throws. */
  readonly onError: 'throws' | 'answers' | 'skips' | 'falls back'
}

export interface Plan {
  readonly steps: readonly PlannedStep[]
  /** After a declined charge, the handler cancels the order and starts over. Without it, the decline is final. */
  readonly cancel: PlannedStep | undefined
}

export function planOf(world: World): Plan {
  const { random } = world
  const names = random.pick([['charge'], ['order', 'charge'], ['order', 'charge', 'transfer'], ['charge', 'transfer']])
  const cancel: PlannedStep = { ...stepOf(world, 'cancel'), onError: 'throws' }
  return { steps: names.map((name) => stepOf(world, name)), cancel: random.chance(0.6) ? cancel : undefined }
}

export function changed(world: World, plan: Plan): Plan {
  const { steps } = plan
  const at = world.random.between(0, steps.length - 1)
  const step = steps[at] as PlannedStep
  const versions = [
    steps.with(at, { ...step, name: `${step.name}-v2` }),
    steps.with(at, { ...step, input: 'v2' }),
    steps.toReversed(),
    steps.toSpliced(at, 0, stepOf(world, 'tax')),
  ]
  // Code that drops a step, or moves it into a transaction, relies on the verdict that it was not executed.
  const trustingVersions = [steps.toSpliced(at, 1), steps.map(({ name, input }) => ({ ...stepOf(world, name), input }))]
  return { ...plan, steps: world.random.pick(world.mode === 'grace' ? [...versions, ...trustingVersions] : versions) }
}

function stepOf({ random, hasOperator }: World, name: string): PlannedStep {
  const selfSettling = ['reconcile', 'reconcile and repeatable', 'transaction'] as const
  return {
    name,
    does: name,
    kind: random.pick(hasOperator ? [...selfSettling, 'plain', 'repeatable'] : selfSettling),
    classifiesErrors: random.chance(0.7),
    input: random.chance(0.5) ? 'v1' : undefined,
    onError: random.pick(['throws', 'answers', 'skips', 'falls back']),
  }
}
