/** Calling a key off. Whether its steps are undone is never chosen for the operator. */

import type { KeyPageJson } from '../../present.js'
import { button, h } from '../kit/dom.js'
import { ask } from './ask.js'

export function cancelButton(key: KeyPageJson, className = ''): HTMLElement | false {
  const { undo, noUndo } = key.outlook.cancel
  return (undo === null || noUndo === null) && button('Cancel this key…', className, () => askCancel(key))
}

function askCancel(key: KeyPageJson): void {
  const { cancel } = key.outlook
  const undo = choice('Undo its finished steps', cancel.undo)
  const noUndo = choice('Undo nothing: it has been put right by hand', cancel.noUndo)
  const choices = h('fieldset', { className: 'stack' }, h('legend', {}, 'What it has done'), undo.label, noUndo.label)
  // What was put right by hand is what the page showed. A batch is written at each look at its items, and never rests.
  const isBatch = key.steps.at(-1)?.kind === 'batch' && key.steps.at(-1)?.state === 'waiting'
  const seen = isBatch ? {} : { revision: key.revision }
  function consequence(): string {
    const effect = (undo.input.checked && undoing(key)) || (noUndo.input.checked && leaving(key, isBatch))
    return `${effect || 'Choose below whether its steps are undone.'} The key never runs again, and this cannot be taken back.`
  }
  ask(key, {
    title: 'Cancel this key',
    consequence,
    confirm: 'Cancel the key',
    reasonHint: 'The key’s callers are shown this.',
    dismiss: 'Keep it',
    isDangerous: true,
    done: 'has its cancel stored.',
    path: 'cancel',
    request: {},
    leadsWithForm: true,
    form: { fields: [choices], read: () => (undo.input.checked ? { undo: true } : { undo: false, ...seen }) },
  })
}

function choice(text: string, refusal: string | null): { input: HTMLInputElement; label: HTMLElement } {
  const input = h('input', { type: 'radio', name: 'undo', required: true, disabled: refusal !== null })
  const words = h('span', {}, text, refusal !== null && h('small', {}, `${refusal}.`))
  return { input, label: h('label', { className: 'check' }, input, words) }
}

function undoing({ stepInDoubt }: KeyPageJson): string {
  const when = stepInDoubt === null ? 'In the background' : `Once the step “${stepInDoubt}” is settled`
  return `No further step starts. ${when}, the finished steps are undone, the last one first.`
}

function leaving({ state, stepInDoubt }: KeyPageJson, isBatch: boolean): string {
  const isInDoubt = state === 'unknown' || stepInDoubt !== null
  return [
    'Nothing is undone: whatever was paid stays paid.',
    isInDoubt && 'Its doubt is closed unsettled, and later proof of payment is a contradiction.',
    isBatch && 'Its items that have not begun are cancelled too.',
  ]
    .filter(Boolean)
    .join(' ')
}
