import type { Ending } from '../model/endings.js'
import type { StepRunner } from './step-runner.js'

/** Stops the steps, and takes from the ending what they do not bear out. */
export function reviewSteps(steps: StepRunner, ending: Ending): Ending {
  steps.stop()
  const passedOver = steps.journal.passedOver()
  if (steps.underWay !== undefined && ending.outcome === 'executed') {
    steps.haltWith('misuse', `The final answer came before the step "${steps.underWay}" had ended: await every step`)
  }
  if (passedOver && ending.outcome === 'executed') {
    steps.haltAsChanged(`"${passedOver.name}" has run, and this code gave its final answer without coming to it`)
  }
  if (steps.halt) {
    const isStillUnknown = ending.outcome === 'unknown' && steps.halt.kind === 'doubt'
    const { reason } = steps.halt
    return isStillUnknown ? { ...ending, reason } : { outcome: 'not-executed', reason }
  }
  // A handler can say that nothing remains of its steps only if it has seen them all.
  const cannotStartOver = passedOver || steps.underWay !== undefined
  return cannotStartOver && ending.outcome === 'not-executed' ? { ...ending, startsOver: false } : ending
}
