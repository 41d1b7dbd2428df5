/** The dialogs that take a verdict on one key, or on its step. */
import type { KeyJson } from '../../present.js'
import { checkField, h } from '../kit/dom.js'
import { responseForm, valueForm } from '../kit/forms.js'
import { timeOf } from '../kit/words.js'
import { ask } from './question.js'

export function askExecuted(key: KeyJson): void {
  const isStep = key.verdictOn === 'step'
  const leftOut = isResumed(key) ? ' Steps that have not run never will.' : ''
  const consequence = isStep
    ? `The step is finished with the value below, and will not run again. ${howItGoesOn(key)}`
    : `The key is completed. Every retry will get the answer below, and the work will not run again.${leftOut}`
  ask(key, {
    title: `Settle ${subjectOf(key)}as executed`,
    consequence: `${consequence} This cannot be undone.`,
    form: isStep || key.kind === 'once' ? valueForm(isStep ? 'step' : 'work') : responseForm(),
    confirm: 'Settle as executed',
    isDangerous: false,
    ...verdictOn(key, 'executed'),
  })
}

export function askNotExecuted(key: KeyJson): void {
  const force = h('input', { type: 'checkbox' })
  const forcing = checkField(force, 'Force it. I am sure that this attempt did not pay and never can.')
  forcing.hidden = true
  ask(key, {
    title: `Settle ${subjectOf(key)}as not executed`,
    ...freeingOf(key),
    form: { fields: [forcing], read: () => ({ force: force.checked }) },
    isDangerous: true,
    ...verdictOn(key, 'not-executed'),
    // The store's clock decides whether it is too early, so forcing is offered only once it has said so.
    explain({ code, message, key: latest = key }) {
      const isAsSeen =
        code === 'too-early' || (code === 'contradicted' && key.history.some(({ type }) => type === 'contradiction'))
      if (!isAsSeen) return undefined
      forcing.hidden = false
      force.focus()
      if (code !== 'too-early' || !latest.graceEndsAt) return message
      const advice = 'Wait, or force it if the provider can no longer act on it. Otherwise it may be paid twice.'
      return `Too early. The request may still be under way until ${timeOf(latest.graceEndsAt)}. ${advice}`
    },
  })
}

export function askTryAgain(key: KeyJson): void {
  ask(key, {
    title: 'Try again',
    consequence: `Finished steps will not run again. ${howItGoesOn(key)} Its history will say “not executed”.`,
    confirm: 'Try again',
    isDangerous: false,
    ...verdictOn(key, 'not-executed'),
    done: 'will be tried again.',
  })
}

function verdictOn(
  key: KeyJson,
  outcome: 'executed' | 'not-executed',
): { path: string; request: object; done: string } {
  const { attemptId, stepInDoubt: step } = key
  const done = `${step === null ? 'is' : `has its step “${step}”`} settled as ${outcome.replace('-', ' ')}.`
  return { path: 'resolve', request: { attemptId, step, outcome }, done }
}

/** What "not executed" does to this key. */
function freeingOf(key: KeyJson): { consequence: string; confirm: string } {
  const risk = 'If the first attempt did move money, it may be paid twice.'
  if (key.verdictOn === 'step') {
    const consequence = `The step will run again, with the same id. ${howItGoesOn(key)} ${risk}`
    return { consequence, confirm: 'Free the step' }
  }
  if (isResumed(key)) {
    return { consequence: `Finished steps will not run again. ${howItGoesOn(key)} ${risk}`, confirm: 'Let it resume' }
  }
  const consequence = `The key is freed. The next retry will run the work again, with the same operation id. ${risk}`
  return { consequence, confirm: 'Free the key' }
}

function isResumed({ steps, resumedBy }: KeyJson): boolean {
  return steps.length > 0 || resumedBy === 'background'
}

function subjectOf({ stepInDoubt }: KeyJson): string {
  return stepInDoubt === null ? '' : `the step “${stepInDoubt}” `
}

function howItGoesOn({ resumedBy }: KeyJson): string {
  return resumedBy === 'background'
    ? 'The key is paused, and its operation goes on in the background.'
    : 'The key is paused, and goes on when its caller retries.'
}
