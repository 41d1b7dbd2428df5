/** The rare changes to one key: a button for each that the server would take, and its dialog. */

import type { KeyJson, KeyPageJson } from '../../present.js'
import { type KeyName, mayChange } from '../kit/api.js'
import { button, type Child, h } from '../kit/dom.js'
import { ask } from './ask.js'
import { cancelButton } from './cancel.js'

export function repairButtons(key: KeyPageJson): Child {
  if (!mayChange()) return undefined
  const offer = (change: KeyPageJson['outlook']['changes'][number], text: string, askIt: typeof askErase): Child =>
    key.outlook.changes.includes(change) && button(text, '', () => askIt(key))
  return h(
    'div',
    { className: 'row' },
    offer('mark-handled', 'Mark as handled…', askMarkHandled),
    // There the card that settles the key has this button.
    key.cause !== 'not-cancellable' && cancelButton(key),
    offer('free', 'Force free…', askForceFree),
    offer('mark-taken', 'Mark as taken…', askMarkTaken),
    offer('erase', 'Erase the response and labels…', askErase),
  )
}

// Each of the rare changes names the revision that was seen, so that a stale page changes nothing.

function askErase(key: KeyJson): void {
  const taken = key.state === 'completed' ? ', so a retry still runs nothing' : ''
  const needed = key.resumedBy === 'background' ? 'input and its steps’ values' : 'steps’ values'
  const keepsValues = key.resumedBy === 'background' || (key.resumedBy !== null && key.steps.length > 0)
  const kept = keepsValues ? ` Its ${needed} stay until it ends, because it needs them to resume.` : ''
  ask(key, {
    title: 'Erase the response and labels',
    consequence: `They are removed for good, with the request’s path. The key stays ${key.state}${taken}.${kept}`,
    confirm: 'Erase',
    isDangerous: true,
    done: 'has had its response and labels erased.',
    path: 'erase',
    request: { revision: key.revision },
  })
}

function askForceFree(key: KeyJson): void {
  ask(key, {
    title: 'Force this key free',
    consequence:
      'This is for a 4xx that your service never gave, such as an ingress’s 404. The stored response is dropped, ' +
      'and the next retry runs the work. If the first attempt did move money, it may be paid twice.',
    confirm: 'Free the key',
    isDangerous: true,
    done: 'is free. Its next retry runs the work.',
    path: 'free',
    request: { revision: key.revision },
  })
}

export function askMarkTaken(key: KeyJson | KeyName): void {
  ask(key, {
    title: 'Mark this key as taken',
    consequence:
      'This is for a key that was paid, and that a restore has forgotten. It is completed with no response, so its ' +
      'retries get 409 for 90 days, and nothing runs. This cannot be undone.',
    confirm: 'Mark as taken',
    isDangerous: true,
    done: 'is marked as taken.',
    path: 'mark-taken',
    request: {},
  })
}

function askMarkHandled(key: KeyJson): void {
  ask(key, {
    title: 'Mark this contradiction as handled',
    consequence:
      'Do this once you have asked the provider, and put right any double or missing payment. The key leaves the ' +
      `list of contradicted keys. It stays ${key.state}, and its history keeps the contradiction.`,
    confirm: 'Mark as handled',
    isDangerous: false,
    done: 'is marked as handled.',
    path: 'mark-handled',
    request: { revision: key.revision },
  })
}
