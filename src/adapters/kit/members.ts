/**
 * Takes over members of a request's objects. V8 keeps a getter in its old space, so a closure in that place would keep
 * its whole request alive until a full collection. All requests therefore share one getter and one setter for each
 * name, and those ask the object whom to call.
 */

/** Answers for some members of one object. */
export interface Keeper {
  read(name: PropertyKey): unknown
  write(name: PropertyKey, value: unknown): void
}

const KEEPERS = Symbol('unavez.keepers')
type Kept = { [KEEPERS]: Map<PropertyKey, Keeper> }

const accessors = new Map<PropertyKey, Pick<PropertyDescriptor, 'get' | 'set'>>()

function accessorsFor(name: PropertyKey): Pick<PropertyDescriptor, 'get' | 'set'> {
  const known = accessors.get(name) ?? {
    get(this: Kept): unknown {
      return this[KEEPERS].get(name)?.read(name)
    },
    set(this: Kept, value: unknown): void {
      this[KEEPERS].get(name)?.write(name, value)
    },
  }
  accessors.set(name, known)
  return known
}

function keepersOf(target: object): Map<PropertyKey, Keeper> {
  if (!Object.hasOwn(target, KEEPERS)) {
    Object.defineProperty(target, KEEPERS, { value: new Map((target as Partial<Kept>)[KEEPERS]) })
  }
  return (target as Kept)[KEEPERS]
}

export function takeOver(target: object, name: PropertyKey, keeper: Keeper, enumerable = false): void {
  const { get, set } = accessorsFor(name)
  keepersOf(target).set(name, keeper)
  Object.defineProperty(target, name, { configurable: true, enumerable, get, set } as PropertyDescriptor)
}

/** Calls `onWrite` after each assignment to a member. */
export function watchMember(target: object, name: string, onWrite: (isChanged: boolean) => void): void {
  takeOver(target, name, new Watched(Reflect.get(target, name), onWrite), true)
}

class Watched implements Keeper {
  constructor(
    private value: unknown,
    private readonly onWrite: (isChanged: boolean) => void,
  ) {}

  read(): unknown {
    return this.value
  }

  write(_name: PropertyKey, value: unknown): void {
    const isChanged = value !== this.value
    this.value = value
    this.onWrite(isChanged)
  }
}

/** Makes these members of `target` stand for those of `draft`, whenever the two functions say so. */
export function divide(
  target: object,
  draft: object,
  names: readonly PropertyKey[],
  readsDraft: () => boolean,
  writesDraft = readsDraft,
): void {
  const division = new Division(target, draft, readsDraft, writesDraft)
  for (const name of names) {
    if (name === KEEPERS) continue
    const descriptor = Object.getOwnPropertyDescriptor(target, name)
    division.remember(name, descriptor)
    takeOver(target, name, division, descriptor?.enumerable)
  }
}

/** The same for methods, both sides of which start as `methods` has them. */
export function divideMethods(target: object, methods: Record<string, unknown>, isDraft: () => boolean): void {
  const slots = new MethodSlots(methods, isDraft)
  for (const name in methods) takeOver(target, name, slots)
}

class MethodSlots implements Keeper {
  private inDraft: Map<PropertyKey, unknown> | undefined
  private inReal: Map<PropertyKey, unknown> | undefined

  constructor(
    private readonly methods: Record<PropertyKey, unknown>,
    private readonly isDraft: () => boolean,
  ) {}

  read(name: PropertyKey): unknown {
    // It asks even if no method is replaced, since to look at one is to use the object: `pipeline` reads its state next.
    const replaced = this.isDraft() ? this.inDraft : this.inReal
    return replaced?.has(name) ? replaced.get(name) : this.methods[name]
  }

  write(name: PropertyKey, value: unknown): void {
    if (this.isDraft()) this.inDraft = (this.inDraft ?? new Map()).set(name, value)
    else this.inReal = (this.inReal ?? new Map()).set(name, value)
  }
}

class Division implements Keeper {
  /** Has each member as it was: a value, or an accessor that is the object's own or inherited. */
  private readonly real: object
  /** For the members that had been taken over before. */
  private earlier: Map<PropertyKey, Keeper> | undefined

  constructor(
    private readonly target: object,
    private readonly draft: object,
    private readonly readsDraft: () => boolean,
    private readonly writesDraft: () => boolean,
  ) {
    this.real = Object.create(Object.getPrototypeOf(target))
  }

  remember(name: PropertyKey, own: PropertyDescriptor | undefined): void {
    const keeper = (this.target as Partial<Kept>)[KEEPERS]?.get(name)
    if (keeper && (!own || own.get === accessorsFor(name).get)) {
      this.earlier = (this.earlier ?? new Map()).set(name, keeper)
    } else if (own) Object.defineProperty(this.real, name, own)
  }

  read(name: PropertyKey): unknown {
    if (this.readsDraft()) return Reflect.get(this.draft, name)
    const earlier = this.earlier?.get(name)
    return earlier ? earlier.read(name) : Reflect.get(this.real, name, this.target)
  }

  write(name: PropertyKey, value: unknown): void {
    const { real } = this
    const earlier = this.earlier?.get(name)
    if (this.writesDraft()) Reflect.set(this.draft, name, value)
    else if (earlier) earlier.write(name, value)
    else Reflect.set(real, name, value, isAccessor(real, name) ? this.target : real)
  }
}

function isAccessor(object: object | null, name: PropertyKey): boolean {
  if (!object) return false
  const descriptor = Object.getOwnPropertyDescriptor(object, name)
  return descriptor ? 'get' in descriptor : isAccessor(Object.getPrototypeOf(object), name)
}
