; The thread pool that runs parallel loops. mlfc_thread_pool.h states its contract.
;
; Every thread has a seat, and the seat's number is the slot that its tasks see. Seat 0 is the
; caller's. To run a loop, the caller deals a contiguous share of the indices to each seat and
; offers the loop to the workers. A thread runs its own share from the front, then steals from
; the back of the others'. A seat's state moves like this:
;
;   0 idle     -> 1 offered   the caller has dealt the shares
;   1 offered  -> 2 running   the worker accepts
;   1 offered  -> 0 idle      the caller finished first, and withdraws the offer
;   2 running  -> 0 idle      the worker finds nothing left to claim
;   0 idle     -> 3 quit      the pool is being resized
;
; So the caller waits only for workers that are running, never for one that has no core yet.
; thread_pool.py appends @spin_hint, the only part that depends on the architecture, and for
; Windows and WebAssembly the POSIX functions that are declared below.

%Pool = type {
  i32,        ; 0 process: the id of the process that the workers live in, or 0 before any start
  i32,        ; 1 taken: 1 while a thread runs a loop on the pool or resizes it
  i64,        ; 2 threads: how many seats are in use
  ptr         ; 3 seats
}

; Seats are 128-byte aligned, the longest cache line of the supported CPUs. All that passes
; between threads in a loop is in the first line; the rest changes only around a sleep.
%Seat = type {
  i64,        ; 0 state
  i64,        ; 1 unclaimed: indices left in the share; below 0 after failed claims
  i64,        ; 2 begin of the share
  i64,        ; 3 end of the share, which thieves lower
  ptr,        ; 4 task
  ptr,        ; 5 context
  i64,        ; 6 slots: how many seats share this loop
  i64,        ; 7 slot: this seat's number
  [8 x i64],  ; padding
  i64,        ; 9 asleep
  ptr,        ; 10 pthread_t
  [14 x i64], ; padding
  [8 x i64],  ; 12 pthread_mutex_t: 40 or 48 bytes on Linux, 64 on macOS
  [8 x i64]   ; 13 pthread_cond_t: 48 bytes on both
}

@first_pool = internal global %Pool zeroinitializer, align 128
@current_pool = internal global ptr @first_pool, align 128

; A size_t is passed as a pointer, whose width it has everywhere.
declare ptr @calloc(ptr, ptr)
declare void @free(ptr)
declare i32 @getpid()
declare i32 @posix_memalign(ptr, ptr, ptr)
declare i32 @pthread_cond_destroy(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(ptr, ptr)
declare i32 @pthread_mutex_destroy(ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @sched_yield()
declare i64 @llvm.smin.i64(i64, i64)

define void @mlfc_parallel_for(ptr %task, ptr %context, i64 %count, i64 %max_slots) nounwind {
entry:
  %wanted = call i64 @llvm.smin.i64(i64 %count, i64 %max_slots)
  %wants_help = icmp sgt i64 %wanted, 1
  br i1 %wants_help, label %take, label %alone
take:
  %pool = load atomic ptr, ptr @current_pool acquire, align 8
  %taken.p = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %was_taken = atomicrmw xchg ptr %taken.p, i32 1 acquire
  %ours = icmp eq i32 %was_taken, 0
  br i1 %ours, label %size, label %alone
size:
  %threads.p = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %threads = load i64, ptr %threads.p
  %slots = call i64 @llvm.smin.i64(i64 %wanted, i64 %threads)
  %has_help = icmp sgt i64 %slots, 1
  br i1 %has_help, label %together, label %give_back
together:
  %seats.p = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %seats = load ptr, ptr %seats.p
  call void @deal(ptr %seats, i64 %slots, ptr %task, ptr %context, i64 %count)
  call void @announce(ptr %pool, i64 %slots, i64 1)
  call void @run_shares(ptr %seats)
  call void @gather(ptr %seats, i64 %slots)
  br label %give_back
give_back:
  store atomic i32 0, ptr %taken.p release, align 4
  br i1 %has_help, label %done, label %alone
alone:
  %index = phi i64 [0, %entry], [0, %take], [0, %give_back], [%next, %run]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %run, label %done
run:
  call void %task(ptr %context, i64 %index, i64 0)
  %next = add i64 %index, 1
  br label %alone
done:
  ret void
}

; Gives each of the first %slots seats the loop and a share of it. Shares differ by at most one.
define internal void @deal(ptr %seats, i64 %slots, ptr %task, ptr %context, i64 %count) nounwind {
entry:
  %least = udiv i64 %count, %slots
  %spare = urem i64 %count, %slots
  br label %each
each:
  %slot = phi i64 [0, %entry], [%next, %each]
  %begin = phi i64 [0, %entry], [%end, %each]
  %gets_spare = icmp ult i64 %slot, %spare
  %extra = zext i1 %gets_spare to i64
  %length = add i64 %least, %extra
  %end = add i64 %begin, %length
  %unclaimed.p = getelementptr %Seat, ptr %seats, i64 %slot, i32 1
  %begin.p = getelementptr %Seat, ptr %seats, i64 %slot, i32 2
  %end.p = getelementptr %Seat, ptr %seats, i64 %slot, i32 3
  %task.p = getelementptr %Seat, ptr %seats, i64 %slot, i32 4
  %context.p = getelementptr %Seat, ptr %seats, i64 %slot, i32 5
  %slots.p = getelementptr %Seat, ptr %seats, i64 %slot, i32 6
  %slot.p = getelementptr %Seat, ptr %seats, i64 %slot, i32 7
  store i64 %length, ptr %unclaimed.p
  store i64 %begin, ptr %begin.p
  store i64 %end, ptr %end.p
  store ptr %task, ptr %task.p
  store ptr %context, ptr %context.p
  store i64 %slots, ptr %slots.p
  store i64 %slot, ptr %slot.p
  %next = add i64 %slot, 1
  %more = icmp ult i64 %next, %slots
  br i1 %more, label %each, label %done
done:
  ret void
}

; Puts seats 1 to %slots - 1, at least one, into %state and wakes their workers.
; The stores come first and share one fence, so that their cache misses overlap.
define internal void @announce(ptr %pool, i64 %slots, i64 %state) nounwind {
entry:
  %seats.p = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %seats = load ptr, ptr %seats.p
  br label %tell
tell:
  %told = phi i64 [1, %entry], [%told.next, %tell]
  %state.p = getelementptr %Seat, ptr %seats, i64 %told, i32 0
  store atomic i64 %state, ptr %state.p release, align 8
  %told.next = add i64 %told, 1
  %more_to_tell = icmp ult i64 %told.next, %slots
  br i1 %more_to_tell, label %tell, label %publish
publish:
  ; Pairs with the fence in @doze: either the worker sees its state, or we see it asleep.
  fence seq_cst
  br label %check
check:
  %slot = phi i64 [1, %publish], [%next, %checked]
  %seat = getelementptr %Seat, ptr %seats, i64 %slot
  %asleep.p = getelementptr %Seat, ptr %seat, i64 0, i32 9
  %asleep = load atomic i64, ptr %asleep.p monotonic, align 8
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %checked, label %rouse
rouse:
  call void @wake(ptr %pool, ptr %seat)
  br label %checked
checked:
  %next = add i64 %slot, 1
  %more = icmp ult i64 %next, %slots
  br i1 %more, label %check, label %done
done:
  ret void
}

; Reserves one index of a seat's share. The plain load keeps a spent share's line shared.
define internal i1 @claim(ptr %seat) alwaysinline nounwind {
entry:
  %unclaimed.p = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %seen = load atomic i64, ptr %unclaimed.p monotonic, align 8
  %worth_trying = icmp sgt i64 %seen, 0
  br i1 %worth_trying, label %try, label %spent
try:
  %before = atomicrmw sub ptr %unclaimed.p, i64 1 monotonic
  %won = icmp sgt i64 %before, 0
  ret i1 %won
spent:
  ret i1 false
}

; Runs tasks as the thread of %seat until every index of the loop is claimed.
define internal void @run_shares(ptr %seat) nounwind {
entry:
  %begin.p = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %task.p = getelementptr %Seat, ptr %seat, i64 0, i32 4
  %context.p = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %slots.p = getelementptr %Seat, ptr %seat, i64 0, i32 6
  %slot.p = getelementptr %Seat, ptr %seat, i64 0, i32 7
  %begin = load i64, ptr %begin.p
  %task = load ptr, ptr %task.p
  %context = load ptr, ptr %context.p
  %slots = load i64, ptr %slots.p
  %slot = load i64, ptr %slot.p
  br label %own
own:
  %index = phi i64 [%begin, %entry], [%index.next, %run_own]
  %claimed = call i1 @claim(ptr %seat)
  br i1 %claimed, label %run_own, label %next_victim
run_own:
  call void %task(ptr %context, i64 %index, i64 %slot)
  %index.next = add i64 %index, 1
  br label %own
next_victim:
  ; Going round from our own seat spreads the thieves over different victims.
  %last = phi i64 [%slot, %own], [%victim, %steal]
  %after = add i64 %last, 1
  %wraps = icmp eq i64 %after, %slots
  %victim = select i1 %wraps, i64 0, i64 %after
  %distance = sub i64 %victim, %slot
  %victim.seat = getelementptr %Seat, ptr %seat, i64 %distance
  %back_home = icmp eq i64 %distance, 0
  br i1 %back_home, label %done, label %steal
steal:
  %stole = call i1 @claim(ptr %victim.seat)
  br i1 %stole, label %run_stolen, label %next_victim
run_stolen:
  %end.p = getelementptr %Seat, ptr %victim.seat, i64 0, i32 3
  %end = atomicrmw sub ptr %end.p, i64 1 monotonic
  %stolen = sub i64 %end, 1
  call void %task(ptr %context, i64 %stolen, i64 %slot)
  br label %steal
done:
  ret void
}

; Withdraws the offers that nobody accepted, and waits for the workers that are running.
define internal void @gather(ptr %seats, i64 %slots) nounwind {
entry:
  br label %each
each:
  %slot = phi i64 [1, %entry], [%next, %idle]
  %state.p = getelementptr %Seat, ptr %seats, i64 %slot, i32 0
  br label %look
look:
  %spins = phi i64 [1, %each], [%spins, %withdraw], [%spins.next, %wait]
  %state = load atomic i64, ptr %state.p acquire, align 8
  switch i64 %state, label %wait [i64 0, label %idle
                                  i64 1, label %withdraw]
withdraw:
  cmpxchg ptr %state.p, i64 1, i64 0 monotonic monotonic
  br label %look
wait:
  ; The caller yields less readily than a worker: the whole run waits while it has no core.
  call void @spin(i64 %spins, i64 8192)
  %spins.next = add i64 %spins, 1
  br label %look
idle:
  %next = add i64 %slot, 1
  %more = icmp ult i64 %next, %slots
  br i1 %more, label %each, label %done
done:
  ret void
}

; One turn of a busy wait. It yields every %period turns: the awaited thread may need this core.
define internal void @spin(i64 %spins, i64 %period) alwaysinline nounwind {
entry:
  call void @spin_hint()
  %phase = urem i64 %spins, %period
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret void
}

define internal ptr @worker(ptr %seat) nounwind {
entry:
  %state.p = getelementptr %Seat, ptr %seat, i64 0, i32 0
  br label %look
look:
  %spins = phi i64 [1, %entry], [1, %accept], [1, %run], [1, %rest], [%spins.next, %wait]
  %state = load atomic i64, ptr %state.p acquire, align 8
  switch i64 %state, label %wait [i64 1, label %accept
                                  i64 3, label %quit]
accept:
  %outcome = cmpxchg ptr %state.p, i64 1, i64 2 acquire monotonic
  %accepted = extractvalue {i64, i1} %outcome, 1
  br i1 %accepted, label %run, label %look
run:
  call void @run_shares(ptr %seat)
  store atomic i64 0, ptr %state.p release, align 8
  br label %look
wait:
  ; 32768 pauses are roughly a millisecond: longer than a serial kernel between two loops.
  call void @spin(i64 %spins, i64 1024)
  %spins.next = add i64 %spins, 1
  %patient = icmp ult i64 %spins, 32768
  br i1 %patient, label %look, label %rest
rest:
  call void @doze(ptr %seat)
  br label %look
quit:
  ret ptr null
}

; Blocks until @wake, unless the seat has stopped being idle. It may also return for no reason.
define internal void @doze(ptr %seat) nounwind {
entry:
  %state.p = getelementptr %Seat, ptr %seat, i64 0, i32 0
  %asleep.p = getelementptr %Seat, ptr %seat, i64 0, i32 9
  %mutex = getelementptr %Seat, ptr %seat, i64 0, i32 12
  %condition = getelementptr %Seat, ptr %seat, i64 0, i32 13
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 1, ptr %asleep.p monotonic, align 8
  fence seq_cst
  %state = load atomic i64, ptr %state.p monotonic, align 8
  %idle = icmp eq i64 %state, 0
  br i1 %idle, label %block, label %done
block:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %done
done:
  store atomic i64 0, ptr %asleep.p monotonic, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}

; A forked child inherits the seats but not the workers. Offers to them are harmless, since they
; are withdrawn, but their mutexes may be locked for good. So the fork check is here, off the
; fast path. pthread_atfork would not do: its handler would outlive code that is unloaded.
define internal void @wake(ptr %pool, ptr %seat) nounwind {
entry:
  %process.p = getelementptr %Pool, ptr %pool, i64 0, i32 0
  %process = load atomic i32, ptr %process.p monotonic, align 4
  %self = call i32 @getpid()
  %worker_exists = icmp eq i32 %process, %self
  br i1 %worker_exists, label %signal, label %forked
signal:
  %asleep.p = getelementptr %Seat, ptr %seat, i64 0, i32 9
  %mutex = getelementptr %Seat, ptr %seat, i64 0, i32 12
  %condition = getelementptr %Seat, ptr %seat, i64 0, i32 13
  call i32 @pthread_mutex_lock(ptr %mutex)
  ; Cleared here too, so that loops dealt while the worker gets up make no more system calls.
  store atomic i64 0, ptr %asleep.p monotonic, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  ret void
forked:
  %threads.p = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store i64 0, ptr %threads.p
  ret void
}

define i32 @mlfc_pool_start(i32 %requested) nounwind {
entry:
  %threads = sext i32 %requested to i64
  %valid = icmp sgt i64 %threads, 0
  br i1 %valid, label %find, label %invalid
find:
  %pool = call ptr @pool_of_this_process()
  %taken.p = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %threads.p = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %missing = icmp eq ptr %pool, null
  br i1 %missing, label %no_memory, label %take
take:
  %was_taken = atomicrmw xchg ptr %taken.p, i32 1 acquire
  %ours = icmp eq i32 %was_taken, 0
  br i1 %ours, label %compare, label %wait
wait:
  call i32 @sched_yield()
  br label %take
compare:
  %running = load i64, ptr %threads.p
  %unchanged = icmp eq i64 %running, %threads
  br i1 %unchanged, label %done, label %resize
resize:
  call void @dismiss_workers(ptr %pool)
  %needs_workers = icmp sgt i64 %threads, 1
  br i1 %needs_workers, label %hire, label %done
hire:
  %error = call i32 @hire_workers(ptr %pool, i64 %threads)
  br label %done
done:
  %status = phi i32 [0, %compare], [0, %resize], [%error, %hire]
  store atomic i32 0, ptr %taken.p release, align 4
  ret i32 %status
invalid:
  ret i32 22  ; EINVAL
no_memory:
  ret i32 12  ; ENOMEM
}

define void @mlfc_pool_stop() nounwind {
  call i32 @mlfc_pool_start(i32 1)
  ret void
}

; The current pool, or null without memory. A forked child abandons the pool that it inherited,
; which a thread that no longer exists may have taken, and gets an empty one.
define internal ptr @pool_of_this_process() nounwind {
entry:
  %self = call i32 @getpid()
  br label %look
look:
  %pool = load atomic ptr, ptr @current_pool acquire, align 8
  %process.p = getelementptr %Pool, ptr %pool, i64 0, i32 0
  cmpxchg ptr %process.p, i32 0, i32 %self monotonic monotonic
  %process = load atomic i32, ptr %process.p monotonic, align 4
  %ours = icmp eq i32 %process, %self
  br i1 %ours, label %done, label %inherited
inherited:
  %empty = call ptr @calloc(ptr inttoptr (i64 1 to ptr), ptr getelementptr (%Pool, ptr null, i64 1))
  %failed = icmp eq ptr %empty, null
  br i1 %failed, label %done, label %replace
replace:
  %outcome = cmpxchg ptr @current_pool, ptr %pool, ptr %empty release monotonic
  %replaced = extractvalue {ptr, i1} %outcome, 1
  br i1 %replaced, label %look, label %beaten
beaten:
  call void @free(ptr %empty)
  br label %look
done:
  %result = phi ptr [%pool, %look], [null, %inherited]
  ret ptr %result
}

; Fills an empty pool to %threads seats, at least two. On an error it keeps the workers it has.
define internal i32 @hire_workers(ptr %pool, i64 %threads) nounwind {
entry:
  %threads.p = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %seats.p = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %bytes = getelementptr %Seat, ptr null, i64 %threads
  %memory_error = call i32 @posix_memalign(ptr %seats.p, ptr inttoptr (i64 128 to ptr), ptr %bytes)
  %seats = load ptr, ptr %seats.p
  %allocated = icmp eq i32 %memory_error, 0
  br i1 %allocated, label %each, label %done
each:
  %slot = phi i64 [1, %entry], [%next, %hired]
  %seat = getelementptr %Seat, ptr %seats, i64 %slot
  %state.p = getelementptr %Seat, ptr %seat, i64 0, i32 0
  %asleep.p = getelementptr %Seat, ptr %seat, i64 0, i32 9
  %thread.p = getelementptr %Seat, ptr %seat, i64 0, i32 10
  %mutex = getelementptr %Seat, ptr %seat, i64 0, i32 12
  %condition = getelementptr %Seat, ptr %seat, i64 0, i32 13
  store i64 0, ptr %state.p
  store i64 0, ptr %asleep.p
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  %thread_error = call i32 @pthread_create(ptr %thread.p, ptr null, ptr @worker, ptr %seat)
  %created = icmp eq i32 %thread_error, 0
  br i1 %created, label %hired, label %refused
hired:
  %next = add i64 %slot, 1
  store i64 %next, ptr %threads.p
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %each, label %done
refused:
  call i32 @pthread_cond_destroy(ptr %condition)
  call i32 @pthread_mutex_destroy(ptr %mutex)
  br label %done
done:
  %status = phi i32 [%memory_error, %entry], [0, %hired], [%thread_error, %refused]
  ret i32 %status
}

; Joins every worker and leaves the pool empty.
define internal void @dismiss_workers(ptr %pool) nounwind {
entry:
  %threads.p = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %seats.p = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %threads = load i64, ptr %threads.p
  %seats = load ptr, ptr %seats.p
  %has_workers = icmp sgt i64 %threads, 1
  br i1 %has_workers, label %tell, label %done
tell:
  call void @announce(ptr %pool, i64 %threads, i64 3)
  br label %each
each:
  %slot = phi i64 [1, %tell], [%next, %each]
  %thread.p = getelementptr %Seat, ptr %seats, i64 %slot, i32 10
  %mutex = getelementptr %Seat, ptr %seats, i64 %slot, i32 12
  %condition = getelementptr %Seat, ptr %seats, i64 %slot, i32 13
  %thread = load ptr, ptr %thread.p
  call i32 @pthread_join(ptr %thread, ptr null)
  call i32 @pthread_cond_destroy(ptr %condition)
  call i32 @pthread_mutex_destroy(ptr %mutex)
  %next = add i64 %slot, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %each, label %done
done:
  call void @free(ptr %seats)
  store ptr null, ptr %seats.p
  store i64 0, ptr %threads.p
  ret void
}
